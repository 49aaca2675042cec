//! A rank's recent samples, cut down to what means and findings need.

use std::collections::{BTreeMap, VecDeque};

use super::hooks::HookTimes;
use super::series::push_bounded;
use super::stats;
use crate::protocol::{CollectiveTraffic, Passes, Phase, Span};

const TICKS: usize = 32;
/// How many samples keep their spans: enough to find one step that every rank has reported.
const TIMELINES: usize = 4;
/// After this many samples of equal work, different work is a change and not normal variation.
const STEADY: usize = 8;
/// The most module times that all ranks together keep. A larger job averages fewer samples.
const MODULE_TIMES: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Tick {
    pub step: u64,
    pub start_ns: u64,
    pub time_ns: u64,
    pub phases: BTreeMap<Phase, u64>,
    pub spans: Vec<Span>,
    /// The root's FLOPs.
    pub work: Option<Passes>,
    pub lower_bound: bool,
    pub collectives: Vec<CollectiveTraffic>,
    /// The cost of the user hooks, by the name of their kind.
    pub hook_ns: HookTimes,
    /// Forward, backward and recompute time for each of the window's `timed`.
    pub times: Vec<[u64; 3]>,
}

/// A rank's recent samples. Modules with unchanged hooks average the same samples, so that a
/// parent's mean covers its children's.
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// The timed modules, as ascending indices into the rank's tree.
    pub timed: Vec<u32>,
    pub ticks: VecDeque<Tick>,
    /// If false, the only tick is a warm-up or predates a change, and the next replaces it.
    pub settled: bool,
    /// For each of `timed`, how many of the oldest ticks predate a change of that module's hooks.
    pub outdated: Vec<usize>,
    /// How many of the oldest ticks predate a change of any module's hooks.
    pub outdated_for_any: usize,
}

impl Window {
    /// Returns whether the tick shows that shapes or the trainable set have changed.
    pub fn push(&mut self, timed: Vec<u32>, tick: Tick, ranks: u32) -> bool {
        let first = self.ticks.is_empty();
        let changed = tick.work.is_some_and(|work| self.is_change(work));
        if changed || !self.settled {
            *self = Self::default();
        }
        self.set_timed(timed);
        self.settled = !first;
        if self.ticks.len() >= TICKS {
            let counts = self.outdated.iter_mut().chain([&mut self.outdated_for_any]);
            counts.for_each(|count| *count = count.saturating_sub(1));
        }
        let with_times = MODULE_TIMES / self.timed.len().max(1) / ranks.max(1) as usize;
        push_bounded(&mut self.ticks, tick, TICKS);
        if let Some(old) = self.ticks.iter_mut().nth_back(TIMELINES) {
            old.spans = Vec::new();
        }
        if let Some(old) = self.ticks.iter_mut().nth_back(with_times.max(1)) {
            old.times = Vec::new();
        }
        changed
    }

    /// Starts the history of the changed modules anew, and keeps that of the others.
    pub fn change_hooks(&mut self, timed: Vec<u32>, changed: impl Fn(u32) -> bool) {
        self.set_timed(timed);
        self.outdated_for_any = self.ticks.len();
        for (&module, outdated) in self.timed.iter().zip(&mut self.outdated) {
            if changed(module) {
                *outdated = self.ticks.len();
            }
        }
    }

    /// A module that was not timed before has no history.
    fn set_timed(&mut self, timed: Vec<u32>) {
        self.outdated.resize(self.timed.len(), 0);
        if timed == self.timed {
            return;
        }
        let columns: Vec<_> = timed.iter().map(|new| self.timed.binary_search(new).ok()).collect();
        for tick in self.ticks.iter_mut().filter(|tick| tick.times.len() == self.timed.len().max(1))
        {
            let time = |column: &Option<usize>| column.map_or([0; 3], |old| tick.times[old]);
            tick.times = columns.iter().map(time).collect();
        }
        let outdated =
            |column: &Option<usize>| column.map_or(self.ticks.len(), |old| self.outdated[old]);
        (self.outdated, self.timed) = (columns.iter().map(outdated).collect(), timed);
    }

    fn is_change(&self, work: Passes) -> bool {
        let Some(last) = self.ticks.back().and_then(|tick| tick.work) else { return false };
        let same = self.ticks.iter().rev().take_while(|tick| tick.work == Some(last));
        // Longer inputs scale both passes alike, but freezing shrinks only the backward one.
        let balance = |work: Passes| stats::ratio(work.backward as f64, work.forward as f64);
        let tilt = balance(work).zip(balance(last)).map_or(0.0, |(now, then)| (now - then).abs());
        work != last && (same.count() >= STEADY || tilt > 0.05)
    }

    /// The oldest tick, or `None` until the window is full.
    pub fn oldest_of_full(&self) -> Option<&Tick> {
        self.ticks.iter().nth_back(TICKS - 1)
    }

    /// The ticks since the last change of hooks, oldest first, or else the last tick, so that a
    /// paused run keeps its figures.
    pub fn current(&self) -> impl ExactSizeIterator<Item = &Tick> + Clone {
        self.ticks.range(self.outdated_for_any.min(self.ticks.len().saturating_sub(1))..)
    }

    /// Weighs each tick by the steps since the one before, as samples are dense only after a change.
    pub fn mean_over_steps(&self, figure: impl Fn(&Tick) -> f64) -> Option<f64> {
        let gaps = self.current().zip(self.current().skip(1));
        let weighted =
            gaps.map(|(before, tick)| (tick.step.saturating_sub(before.step) as f64, tick));
        let total = weighted.clone().map(|(steps, tick)| steps * figure(tick)).sum();
        stats::ratio(total, weighted.map(|it| it.0).sum())
            .or_else(|| self.current().next().map(figure))
    }

    /// For each of `timed`, its mean time, and its total time in each sample, oldest first. Where
    /// shapes vary from step to step, only the samples that did this work enter the mean, so that
    /// FLOPs over time is a rate that was really achieved.
    pub fn module_times(&self, work: Option<Passes>) -> impl Iterator<Item = (Passes, Vec<u64>)> {
        let is_alike = |tick: &Tick| work.zip(tick.work).is_none_or(|(a, b)| a == b);
        let ticks: Vec<_> = self.ticks.iter().map(|it| (&it.times[..], is_alike(it))).collect();
        (0..self.timed.len()).map(move |column| {
            let outdated = self.outdated.get(column).copied().unwrap_or(0);
            let (mut totals, mut sums) =
                (Vec::with_capacity(ticks.len()), [(Passes::default(), 0); 2]);
            for &(times, is_alike) in &ticks[outdated.min(ticks.len().saturating_sub(1))..] {
                let Some(&[forward, backward, recompute]) = times.get(column) else { continue };
                let (time, (sum, count)) =
                    (Passes { forward, backward, recompute }, &mut sums[usize::from(is_alike)]);
                *sum += time;
                *count += 1;
                totals.push(time.total());
            }
            let [others, alike] = sums;
            let (sum, count) = if alike.1 > 0 { alike } else { others };
            let [forward, backward, recompute] =
                [sum.forward, sum.backward, sum.recompute].map(|ns| ns / u64::max(count, 1));
            (Passes { forward, backward, recompute }, totals)
        })
    }

    /// The ticks that still have their spans, newest first.
    pub fn timelines(&self) -> impl Iterator<Item = &Tick> {
        self.ticks.iter().rev().take(TIMELINES)
    }
}

/// Adds one rank's recent figures to those of others, lining the newest up and keeping only
/// as many as all of them have. An empty sum takes them all.
pub fn add_aligned(sum: &mut Vec<u64>, terms: Vec<u64>) {
    if sum.is_empty() {
        return *sum = terms;
    }
    sum.drain(..sum.len().saturating_sub(terms.len()));
    for (sum, &term) in sum.iter_mut().rev().zip(terms.iter().rev()) {
        *sum = sum.saturating_add(term);
    }
}

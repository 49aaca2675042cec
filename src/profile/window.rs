//! A rank's recent samples, cut down to what means and findings need.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::hooks::KINDS;
use super::series::push_bounded;
use super::stats;
use crate::protocol::{Passes, Phase, Span};

const TICKS: usize = 32;
/// Enough to find one step that every rank has reported.
const TIMELINES: usize = 4;
/// After this many samples of the same size, another size is a change, and not the data's habit.
const STEADY: usize = 8;
/// The module times that all ranks together keep. A larger job takes its means over fewer samples.
const MODULE_TIMES: usize = 1 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tick {
    pub step: u64,
    pub start_ns: u64,
    pub time_ns: u64,
    pub phases: BTreeMap<Phase, u64>,
    pub spans: Vec<Span>,
    /// The root's FLOPs.
    pub work: Option<Passes>,
    /// The cost of each kind of user hook.
    pub hook_ns: [Option<u64>; KINDS.len()],
    /// Forward, backward and recompute time for each of the window's `timed`.
    pub times: Vec<[u64; 3]>,
}

impl Tick {
    pub fn spent_in(&self, phases: &[Phase]) -> f64 {
        phases.iter().filter_map(|phase| self.phases.get(phase)).map(|&ns| ns as f64).sum()
    }

    pub fn time(&self, column: usize) -> Option<Passes> {
        let &[forward, backward, recompute] = self.times.get(column)?;
        Some(Passes { forward, backward, recompute })
    }
}

/// Every tick times the same modules, so that a parent's mean covers its children's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Window {
    /// Indices into the rank's tree, ascending.
    pub timed: Vec<u32>,
    pub ticks: VecDeque<Tick>,
    /// If not, the only tick is a warm-up or predates a change, and gives way to the next.
    settled: bool,
}

impl Window {
    /// Returns whether the tick shows that shapes or the trainable set have changed.
    pub fn push(&mut self, timed: Vec<u32>, tick: Tick, ranks: u32) -> bool {
        let first = self.ticks.is_empty();
        let changed = tick.work.is_some_and(|work| self.is_change(work));
        if changed || !self.settled || timed != self.timed {
            self.ticks.clear();
        }
        let with_times = MODULE_TIMES / timed.len().max(1) / ranks.max(1) as usize;
        (self.timed, self.settled) = (timed, !first);
        push_bounded(&mut self.ticks, tick, TICKS);
        if let Some(old) = self.ticks.iter_mut().nth_back(TIMELINES) {
            old.spans = Vec::new();
        }
        if let Some(old) = self.ticks.iter_mut().nth_back(with_times.max(1)) {
            old.times = Vec::new();
        }
        changed
    }

    fn is_change(&self, work: Passes) -> bool {
        let Some(last) = self.ticks.back().and_then(|tick| tick.work) else { return false };
        let same = self.ticks.iter().rev().take_while(|tick| tick.work == Some(last));
        // Longer inputs scale both passes alike, but freezing shrinks only the backward one.
        let balance = |work: Passes| stats::ratio(work.backward as f64, work.forward as f64);
        let tilt = balance(work).zip(balance(last)).map_or(0.0, |(now, then)| (now - then).abs());
        work != last && (same.count() >= STEADY || tilt > 0.05)
    }

    /// `None` until older ticks have begun to give way.
    pub fn oldest_of_full(&self) -> Option<&Tick> {
        self.ticks.iter().nth_back(TICKS - 1)
    }

    pub fn mean(&self, figure: impl Fn(&Tick) -> f64) -> Option<f64> {
        stats::ratio(self.ticks.iter().map(figure).sum(), self.ticks.len() as f64)
    }

    /// The mean time of each of `timed`. Where shapes vary from step to step, only the samples that
    /// did this work enter, so that FLOPs over time is a rate that was really achieved.
    pub fn mean_times(&self, work: Option<Passes>) -> Vec<Passes> {
        let timed = || self.ticks.iter().filter(|tick| tick.times.len() == self.timed.len());
        let mut alike: Vec<_> = timed().filter(|tick| tick.work == work).collect();
        if alike.is_empty() {
            alike.extend(timed());
        }
        let count = alike.len().max(1) as u64;
        let mean = |column| {
            let mut sum = Passes::default();
            alike.iter().filter_map(|tick| tick.time(column)).for_each(|time| sum += time);
            Passes {
                forward: sum.forward / count,
                backward: sum.backward / count,
                recompute: sum.recompute / count,
            }
        };
        (0..self.timed.len()).map(mean).collect()
    }

    /// The ticks that still have their spans, newest first.
    pub fn timelines(&self) -> impl Iterator<Item = &Tick> {
        self.ticks.iter().rev().take(TIMELINES)
    }
}

/// Adds one rank's recent figures to those of others, lining the newest up and keeping only
/// as many as all of them have. An empty sum takes them all.
pub fn add_aligned(sum: &mut Vec<u64>, terms: impl ExactSizeIterator<Item = u64>) {
    if sum.is_empty() {
        return sum.extend(terms);
    }
    sum.drain(..sum.len().saturating_sub(terms.len()));
    let surplus = terms.len() - sum.len();
    for (sum, term) in sum.iter_mut().zip(terms.skip(surplus)) {
        *sum = sum.saturating_add(term);
    }
}

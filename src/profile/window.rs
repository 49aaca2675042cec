//! A rank's recent samples, cut down to what means and findings need.

use std::collections::{BTreeMap, VecDeque};

use super::series::push_bounded;
use super::stats;
use crate::protocol::{Passes, Phase, Span};

const TICKS: usize = 32;
/// Enough to find one step that every rank has reported.
const TIMELINES: usize = 4;

/// The kinds of user hook, in the order of `Tick::hook_ns`.
pub const KINDS: [&str; 4] = ["flops", "time", "memory", "numerics"];

#[derive(Clone, Default)]
pub struct Tick {
    pub step: u64,
    pub start_ns: u64,
    pub time_ns: u64,
    pub phases: BTreeMap<Phase, u64>,
    pub spans: Vec<Span>,
    /// The root's FLOPs.
    pub work: Option<Passes>,
    pub hook_ns: [Option<u64>; KINDS.len()],
    /// One for each of the window's `timed`.
    pub times: Vec<Passes>,
}

impl Tick {
    pub fn spent_in(&self, phases: &[Phase]) -> f64 {
        phases.iter().filter_map(|phase| self.phases.get(phase)).map(|&ns| ns as f64).sum()
    }

    /// Longer inputs scale both passes alike, but freezing shrinks only the backward one.
    pub fn trains_differently_from(&self, earlier: &Self) -> bool {
        let balance = |tick: &Self| {
            tick.work.and_then(|work| stats::ratio(work.backward as f64, work.forward as f64))
        };
        balance(self).zip(balance(earlier)).is_some_and(|(now, then)| (now - then).abs() > 0.05)
    }
}

/// Every tick times the same modules, so that a parent's mean covers its children's.
#[derive(Clone, Default)]
pub struct Window {
    /// Indices into the rank's tree, ascending.
    pub timed: Vec<u32>,
    pub ticks: VecDeque<Tick>,
    /// If not, the only tick is a warm-up or predates a change, and gives way to the next.
    pub settled: bool,
}

impl Window {
    pub fn push(&mut self, timed: Vec<u32>, tick: Tick) {
        let first = self.ticks.is_empty();
        if !self.settled || timed != self.timed {
            self.ticks.clear();
        }
        (self.timed, self.settled) = (timed, !first);
        push_bounded(&mut self.ticks, tick, TICKS);
        if let Some(old) = self.ticks.iter_mut().nth_back(TIMELINES) {
            old.spans = Vec::new();
        }
    }

    pub fn mean(&self, figure: impl Fn(&Tick) -> f64) -> Option<f64> {
        stats::ratio(self.ticks.iter().map(figure).sum(), self.ticks.len() as f64)
    }

    /// The mean time of the module at this place in `timed`.
    pub fn mean_time(&self, place: usize) -> Passes {
        let mut sum = Passes::default();
        self.ticks.iter().for_each(|tick| sum += tick.times[place]);
        let count = self.ticks.len().max(1) as u64;
        Passes {
            forward: sum.forward / count,
            backward: sum.backward / count,
            recompute: sum.recompute / count,
        }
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

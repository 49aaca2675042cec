//! The time that a rank has spent in each phase, over every step since its setup last changed.

use std::collections::{BTreeMap, VecDeque};

use super::stats::{self, Estimate};
use crate::protocol::Phase;

/// The recent steps are the fewest that reach both this count and this time.
pub const RECENT_STEPS: usize = 100;
pub const RECENT_NS: u64 = 10_000_000_000;
/// The sizes of blocks. Older steps merge into larger ones, so that thousands take little room.
const BLOCK_SIZES: [u64; 5] = [1, 4, 16, 64, 256];
const BLOCKS_OF_A_SIZE: usize = 16;
const MERGED_AT_ONCE: usize = 4;

/// Consecutive steps, added up.
#[derive(Clone, Debug, Default)]
pub struct Block {
    pub steps: u64,
    pub time_ns: u64,
    pub phases: PhaseTimes,
}

/// The time in each phase that occurred. Rules read thousands of these, so it is not a map.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseTimes([Option<u64>; Phase::ALL.len()]);

impl From<BTreeMap<Phase, u64>> for PhaseTimes {
    fn from(times: BTreeMap<Phase, u64>) -> Self {
        Self(Phase::ALL.map(|phase| times.get(&phase).copied()))
    }
}

impl From<PhaseTimes> for BTreeMap<Phase, u64> {
    fn from(times: PhaseTimes) -> Self {
        Phase::ALL.into_iter().filter_map(|phase| Some((phase, times.0[phase as usize]?))).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Timings {
    /// The blocks, newest first and without the warm-up.
    pub blocks: VecDeque<Block>,
    pub seen: u64,
}

/// A rank's latest steps.
#[derive(Clone, Copy)]
pub struct Period<'a> {
    timings: &'a Timings,
    blocks: usize,
}

impl Timings {
    pub fn push(&mut self, time_ns: u64, phases: &BTreeMap<Phase, u64>) {
        self.blocks.push_front(Block { steps: 1, time_ns, phases: phases.clone().into() });
        let warm_up = stats::warm_up_steps(self.seen);
        self.seen = self.seen.saturating_add(1);
        if stats::warm_up_steps(self.seen) > warm_up {
            self.blocks.pop_back();
        }
        let mut start = 0;
        for size in BLOCK_SIZES {
            let count = self.blocks.range(start..).take_while(|block| block.steps == size).count();
            if count < BLOCKS_OF_A_SIZE + MERGED_AT_ONCE {
                return;
            }
            let end = start + count;
            start = end - MERGED_AT_ONCE;
            let merged = self.blocks.drain(start..end).fold(Block::default(), Block::plus);
            self.blocks.insert(start, merged);
        }
        self.blocks.truncate(start);
    }

    /// The fewest of the latest steps that reach both this count and this time, or else all.
    pub fn latest(&self, steps: u64, time_ns: u64) -> Period<'_> {
        let mut missing = (steps, time_ns);
        let needed = self.blocks.iter().take_while(|block| {
            let wanted = missing != (0, 0);
            missing.0 = missing.0.saturating_sub(block.steps);
            missing.1 = missing.1.saturating_sub(block.time_ns);
            wanted
        });
        Period { timings: self, blocks: needed.count() }
    }
}

impl Block {
    fn plus(mut self, other: Self) -> Self {
        self.steps = self.steps.saturating_add(other.steps);
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        for (sum, time_ns) in self.phases.0.iter_mut().zip(other.phases.0) {
            *sum = stats::add(*sum, time_ns);
        }
        self
    }

    fn spent_in(&self, phases: &[Phase]) -> f64 {
        phases.iter().filter_map(|&phase| self.phases.0[phase as usize]).map(|ns| ns as f64).sum()
    }
}

impl<'a> Period<'a> {
    fn blocks(self) -> impl Iterator<Item = &'a Block> + Clone {
        self.timings.blocks.iter().take(self.blocks)
    }

    pub fn steps(self) -> u64 {
        self.blocks().map(|block| block.steps).fold(0, u64::saturating_add)
    }

    pub fn time_ns(self) -> f64 {
        self.blocks().map(|block| block.time_ns as f64).sum()
    }

    pub fn step_ns(self) -> Option<f64> {
        stats::ratio(self.time_ns(), self.steps() as f64)
    }

    pub fn newer_half(self) -> Self {
        self.timings.latest(self.steps().div_ceil(2), 0)
    }

    /// The time in these phases, per step.
    pub fn per_step(self, phases: &[Phase]) -> Estimate {
        Estimate::of_ratio(self.blocks().map(|block| (block.spent_in(phases), block.steps as f64)))
    }

    /// The phase's share of the total time.
    pub fn share(self, phase: Phase) -> f64 {
        let spent = self.blocks().map(|block| block.spent_in(&[phase])).sum();
        stats::ratio(spent, self.time_ns()).unwrap_or(0.0)
    }

    /// The time per step by which the phase exceeds this share of the step.
    pub fn excess(self, phase: Phase, share: f64) -> Estimate {
        let excess = |block: &Block| block.spent_in(&[phase]) - share * block.time_ns as f64;
        Estimate::of_ratio(self.blocks().map(|block| (excess(block), block.steps as f64)))
    }

    /// The time per step in each phase that occurred.
    pub fn phases(self) -> BTreeMap<Phase, u64> {
        let sum = self.blocks().cloned().fold(Block::default(), Block::plus);
        PhaseTimes(sum.phases.0.map(|time_ns| Some(time_ns? / sum.steps.max(1)))).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_loses_no_step_until_the_oldest_give_way() {
        let mut timings = Timings::default();
        for step in 1..=20_000 {
            timings.push(step, &[(Phase::Data, step)].into());
            let all = timings.latest(u64::MAX, 0);
            let first = step + 1 - all.steps();
            assert!(first == stats::warm_up_steps(step) + 1 || all.steps() > 5000, "at {step}");
            assert_eq!(all.time_ns(), ((first + step) * all.steps() / 2) as f64);
            assert!(timings.blocks.len() < 100);
        }
    }
}

//! The time of many steps, added up by phase.

use std::collections::BTreeMap;

use super::{Mean, Overall};
use crate::protocol::{Phase, Step};

/// The slowest step is an outlier, due to a busy machine, if it took this many times as long as any
/// of enough other steps. A delay over `LONGEST_OUTLIER_NS` is the job's own, and counts.
const OUTLIER_FACTOR: u64 = 3;
const FEWEST_BESIDE_AN_OUTLIER: u64 = 7;
const LONGEST_OUTLIER_NS: u64 = 500_000_000;

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// The slowest step, kept out of the sums below so that it can be dropped as an outlier.
    pub slowest: Option<Step>,
    pub second_slowest_ns: u64,
    pub steps: u64,
    pub steps_with_phases: u64,
    pub time: Moments,
    pub phases: BTreeMap<Phase, Moments>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Moments {
    pub sum: f64,
    pub squares: f64,
}

impl Totals {
    pub fn with<'a>(mut self, steps: impl IntoIterator<Item = &'a Step>) -> Self {
        steps.into_iter().for_each(|step| self.add(step));
        self
    }

    pub fn add(&mut self, step: &Step) {
        if self.slowest.as_ref().is_some_and(|slowest| slowest.time_ns >= step.time_ns) {
            self.add_to_sums(step);
        } else if let Some(former) = self.slowest.replace(step.clone()) {
            self.add_to_sums(&former);
        }
    }

    /// The means of every step. `None` if there is no step.
    pub fn means(mut self) -> Option<Overall> {
        if let Some(slowest) = self.slowest.take() {
            self.add_to_sums(&slowest);
        }
        let mostly_measured = self.steps_with_phases >= self.steps.div_ceil(2);
        let phases = self.phases.iter().filter(|_| mostly_measured);
        (self.steps > 0).then(|| Overall {
            step_ns: self.time.mean(self.steps),
            phases: phases.map(|(&phase, time)| (phase, time.mean(self.steps))).collect(),
            outlier: None,
        })
    }

    /// The means without a single outlier. Slow steps that recur all count, however rare.
    pub fn means_without_outlier(mut self) -> Option<Overall> {
        let limit = self.second_slowest_ns.saturating_mul(OUTLIER_FACTOR);
        let enough = self.steps >= FEWEST_BESIDE_AN_OUTLIER;
        let outlier = self.slowest.take_if(|slowest| {
            enough && (limit.saturating_add(1)..LONGEST_OUTLIER_NS).contains(&slowest.time_ns)
        });
        Some(Overall { outlier, ..self.means()? })
    }

    fn add_to_sums(&mut self, step: &Step) {
        self.second_slowest_ns = self.second_slowest_ns.max(step.time_ns);
        self.steps = self.steps.saturating_add(1);
        self.time.add(step.time_ns);
        if step.phases.is_empty() {
            // The phases must add up to the step even if a few steps could not be divided.
            return self.phases.entry(Phase::Other).or_default().add(step.time_ns);
        }
        self.steps_with_phases = self.steps_with_phases.saturating_add(1);
        for (&phase, &time_ns) in &step.phases {
            self.phases.entry(phase).or_default().add(time_ns);
        }
    }
}

impl Moments {
    fn add(&mut self, value: u64) {
        self.sum += value as f64;
        self.squares += (value as f64).powi(2);
    }

    /// Steps that added nothing count as zeros.
    fn mean(self, count: u64) -> Mean {
        let mean = self.sum / count as f64;
        let variance = (self.squares - self.sum * mean).max(0.0) / (count - 1).max(1) as f64;
        let count = count.try_into().unwrap_or(u32::MAX);
        Mean { mean: mean as u64, spread: variance.sqrt() as u64, count }
    }
}

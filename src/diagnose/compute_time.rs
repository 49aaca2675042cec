//! The time that a rank computes for in a step, for the rules that compare ranks.

use super::evidence::{Evidence, Replica};
use crate::profile::stats::{self, Estimate};
use crate::protocol::Phase;
use crate::units::duration;

/// How many standard errors a gap must be over its limit. Reaching this takes about 7 slow steps.
const CONFIDENCE: f64 = 2.5;

#[derive(Clone, Copy)]
pub struct ComputeTime {
    pub mean: f64,
    error: f64,
    newer_half: f64,
}

impl ComputeTime {
    pub fn of(replica: &Replica, evidence: &Evidence) -> Self {
        let phases: &[Phase] = match evidence.is_backward_free_of_waits() {
            true => &[Phase::Forward, Phase::Backward, Phase::Recompute],
            false => &[Phase::Forward],
        };
        let Estimate { mean, error } = replica.period.per_step(phases);
        Self { mean, error, newer_half: replica.period.newer_half().per_step(phases).mean }
    }

    /// `60.0 ms a step`, with the pass if only one is compared.
    pub fn describe(mean_ns: f64, evidence: &Evidence) -> String {
        let pass = if evidence.is_backward_free_of_waits() { "" } else { " in its forward pass" };
        format!("{} a step{pass}", duration(mean_ns as u64))
    }

    pub fn median(ranks: &[Self]) -> Option<Self> {
        let median = |figure: fn(&Self) -> f64| stats::median(ranks.iter().map(figure));
        let (mean, error) = (median(|it| it.mean)?, median(|it| it.error)?);
        Some(Self { mean, error, newer_half: median(|it| it.newer_half)? })
    }

    /// Whether this time exceeds the others' by `factor`, recently too, and by a tenth of a step.
    pub fn holds_up(self, others: Self, factor: f64, replica: &Replica) -> bool {
        let error = self.error.hypot(factor * others.error);
        others.mean > 0.0
            && Estimate { mean: self.mean, error }.exceeds(factor * others.mean, CONFIDENCE)
            && self.newer_half > factor * others.newer_half
            && replica.period.step_ns().is_some_and(|step| self.mean - others.mean > 0.1 * step)
    }
}

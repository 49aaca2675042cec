//! The figures that every step has, whether it is sampled or not.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Phase, Real};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Step {
    /// The step's number, from 1.
    pub step: u64,
    pub loss: Option<Real>,
    /// The gradient norm before clipping.
    pub grad_norm: Option<Real>,
    /// The learning rate of the first parameter group.
    pub lr: Option<Real>,
    /// The learning rate of every parameter group, if there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lrs: Vec<Real>,
    pub skipped: bool,
    pub time_ns: u64,
    /// The samples that all ranks together took in the step.
    pub samples: Option<u64>,
    /// The tokens that all ranks together took in the step.
    pub tokens: Option<u64>,
    /// The passes over the data by the step's end, if the size of the data is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<Real>,
    /// How many of `tokens` the attention mask marks as padding, where there is a mask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding: Option<u64>,
    /// The time in each phase, which sums to `time_ns`, or nothing if phases were not measured. A
    /// rank reports its own, and a snapshot holds the mean over ranks.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub phases: BTreeMap<Phase, u64>,
    /// The Python agent's own time, which is a part of the phase `other`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overhead_ns: Option<u64>,
}

impl Step {
    /// The step's time without evaluating, saving and compiling, which train nothing.
    pub fn training_ns(&self) -> u64 {
        let asides = [Phase::Evaluation, Phase::Checkpoint, Phase::Compile];
        asides
            .iter()
            .filter_map(|phase| self.phases.get(phase))
            .fold(self.time_ns, |rest, &ns| rest.saturating_sub(ns))
    }

    /// The step as it would have been without the agent's overhead.
    pub fn without_overhead(&self) -> Self {
        let (mut step, overhead_ns) = (self.clone(), self.overhead_ns.unwrap_or(0));
        (step.time_ns, step.overhead_ns) = (step.time_ns.saturating_sub(overhead_ns), None);
        step.phases.entry(Phase::Other).and_modify(|ns| *ns = ns.saturating_sub(overhead_ns));
        step
    }
}

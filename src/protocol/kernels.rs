//! What the `kernels` hook measures.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Phase;

/// One profiled step on one rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Kernels {
    pub step: u64,
    /// Whether the rows are a GPU's kernels. On a CPU they are operators.
    pub on_gpu: bool,
    /// The time of the whole step.
    pub time_ns: u64,
    /// The time in which the GPU ran nothing.
    pub idle_ns: Option<u64>,
    pub kernels: Vec<Kernel>,
    /// The longest times in which the GPU ran nothing.
    pub gaps: Vec<Gap>,
    /// Why nothing was measured.
    pub unavailable: Option<String>,
}

/// All calls of a kernel in one module and phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Kernel {
    /// The nearest module with a `kernels` hook, as an index into the rank's tree.
    pub module: Option<u32>,
    pub name: String,
    pub phase: Phase,
    pub calls: u64,
    pub time_ns: u64,
    pub flops: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The time from the start of the step to the start of the gap.
    pub start_ns: u64,
    pub time_ns: u64,
    pub phase: Phase,
    pub module: Option<u32>,
    /// The kernel that ended the gap.
    pub before: String,
}

//! What the always-on checks of a source report.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bytes, Frame, Phase, Real, StepPoint};

/// The memory that a rank holds between two steps, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MemoryReading {
    /// The step that has just ended.
    pub step: u64,
    /// The process's resident memory, without mapped files.
    pub resident: Option<u64>,
    /// The figures of the GPU's caching allocator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocator: Option<AllocatorBytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AllocatorBytes {
    /// What tensors hold now.
    pub allocated: u64,
    /// The most that tensors have held.
    pub peak: u64,
    /// What the allocator has taken from the GPU, its cache included.
    pub reserved: u64,
    /// The GPU's whole memory.
    pub capacity: u64,
}

/// The tensors of one step that the job still held some steps later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Retained {
    pub step: u64,
    pub bytes: u64,
    pub tensors: u64,
    /// The lowest module that made most of the bytes.
    pub module: Option<String>,
    /// The type and shape of the largest tensor, and the line that made it.
    pub largest: Option<String>,
    pub source: Option<Frame>,
    /// The line is only where the `forward` that made the tensor begins.
    pub source_is_rough: bool,
    pub holds_graph: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FailedAllocation {
    #[serde(flatten)]
    pub point: StepPoint,
    pub asked: Option<u64>,
    pub on_device: bool,
    pub stack: Vec<Frame>,
    pub held: Bytes,
    pub reading: MemoryReading,
}

/// The first loss or gradient of a Python job that was not finite, and its origin as far as known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NonFinite {
    pub step: u64,
    pub place: NonFinitePlace,
    /// The loss, unless it was finite.
    pub loss: Option<Real>,
    pub module: Option<String>,
    pub operation: Option<String>,
    pub source: Option<Frame>,
    /// The last module whose parameters got a non-finite gradient.
    pub last_reached: Option<String>,
    /// The step in which every module was watched, if that is how the origin was found.
    pub located_in_step: Option<u64>,
}

/// Where a non-finite value began, in the order in which one leads to the next.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum NonFinitePlace {
    Input,
    Weights,
    Forward,
    /// The model's outputs were finite.
    Loss,
    Backward,
}

/// A line of the job and the time spent under it, from samples of the stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HotLine {
    pub phase: Phase,
    /// The innermost line in the user's own code.
    pub source: Frame,
    /// The innermost line of all that took over half of this time, or else `source`.
    pub innermost: Frame,
    pub time_ns: u64,
}

/// A step that took far longer than usual, with evaluating, saving, compiling and waiting left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlowStep {
    pub step: u64,
    pub extra_ns: u64,
    pub garbage_ns: u64,
    /// The line that took the most time in the step.
    pub line: Option<HotLine>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SyncLine {
    pub operation: String,
    pub source: Frame,
    pub count: u64,
}

/// A function that `torch.compile` has compiled more than once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recompiled {
    pub function: Frame,
    /// The number of steps in which the function was compiled again, and the first and last of them.
    pub steps: u64,
    pub first_step: u64,
    pub last_step: u64,
    pub time_ns: u64,
    /// The guard that failed last, in torch's words, and the line that it stems from.
    pub guard: Option<String>,
    pub guard_source: Option<Frame>,
}

/// Checksums of some values after a step, or at step 0 before any update.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checksum {
    pub step: u64,
    /// The lowest rank among the sender's replicas, or `None` where replicas cannot be told.
    pub first_replica: Option<u32>,
    /// The job has asked DDP to keep these weights equal.
    pub has_ddp: bool,
    /// The sum of the weights, and the sum of their magnitudes.
    pub weights: Option<[Real; 2]>,
    pub batch: Option<u32>,
}

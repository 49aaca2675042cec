//! Everything known about a run at one moment: what `w` writes and what the screen draws.
//! Successive snapshots share the parts behind an `Arc`, which seldom change.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kernels::KernelTable;
use crate::error::Failure;
use crate::protocol::{
    Bytes, CollectiveTraffic, Compilation, Device, Finding, Frame, Gpu, HookInfo, HostReading,
    HotLine, Memory, MemoryReading, ModuleInfo, Moment, Numerics, Op, Passes, Phase, Progress,
    RankCoords, Real, RunInfo, Source, Span, State, Step, StepPoint, Traffic, WorkerStack,
};

pub const SCHEMA: &str = "dstop.snapshot/1";

/// A profile of a training run. Counts are in base units, and `null` means not measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Snapshot {
    #[schemars(extend("const" = SCHEMA))]
    pub schema: String,
    /// The Unix time of the last event.
    pub at_ns: u64,
    pub source: Option<Source>,
    /// What is being trained and how. The run's `config` and `origins` are at the top level
    /// instead.
    pub run: RunInfo,
    pub config: Option<serde_json::Value>,
    pub origins: BTreeMap<String, String>,
    pub versions: BTreeMap<String, String>,
    pub hardware: Hardware,
    /// The hook kinds that the source can attach.
    pub kinds: Vec<String>,
    /// The commands that the source takes.
    pub verbs: Vec<String>,
    pub state: State,
    /// Whether a Python job has ended after it was told to stop.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    pub unsharded: bool,
    pub progress: Option<Progress>,
    pub failure: Option<Failure>,
    /// The last step that every rank has completed.
    pub step: u64,
    pub resumed_from: Option<u64>,
    /// The last 1,000 completed steps, oldest first.
    pub steps: Vec<Step>,
    /// The whole run, merged into at most 512 buckets of steps.
    pub history: Vec<Bucket>,
    /// The scalars that the job has logged, by name. Of a long series the older part is thinned.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, Vec<MetricPoint>>,
    /// The last 500 saves and changes of hooks, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub milestones: Vec<Milestone>,
    pub rates: Rates,
    /// The time per step in each phase, as a mean over ranks and over the steps of `rates.step_ns`.
    pub phases: BTreeMap<Phase, Mean>,
    /// The mean step time and phases that `dstop diff` compares.
    pub overall: Option<Overall>,
    /// One row for each module, parents before children.
    pub modules: Vec<ModuleRow>,
    pub hooks: Vec<HookRow>,
    pub ranks: Vec<RankRow>,
    /// One row for each collective operation and group: the mean per step of the ranks that call it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collectives: Vec<CollectiveTraffic>,
    /// What `torch.compile` has done on the lowest rank that uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compilation: Option<Arc<Compilation>>,
    /// What the `kernels` hooks have measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernels: Option<Arc<KernelTable>>,
    pub findings: Vec<Finding>,
    /// The Python stacks of the living ranks, with equal ones grouped and the odd one first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<StackGroup>,
    /// The first rank's lines that take the most time per step, estimated from samples of its stack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hot_lines: Vec<HotLine>,
    /// The memory over the whole run, thinned, of the rank that holds the most.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<MemoryReading>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_spent: Option<TimeSpent>,
    /// The last 500 lines of output.
    pub log: Vec<LogLine>,
    /// How many samples the ranks dropped rather than wait for the supervisor.
    pub dropped: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hardware {
    /// The distinct device names.
    pub devices: Vec<String>,
    /// The peak FLOP/s of all ranks together.
    pub peak_flops: Option<u64>,
    /// Recent NVML readings, oldest first, each with one entry per GPU.
    pub gpus: Vec<Vec<Gpu>>,
    /// Recent readings of the supervisor's host, five seconds apart and oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host: Vec<HostReading>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MetricPoint {
    pub step: u64,
    pub value: Real,
}

impl MetricPoint {
    /// The first point with the lowest finite value.
    pub fn lowest(series: &[Self]) -> Option<&Self> {
        let finite = series.iter().filter(|it| it.value.0.is_finite());
        finite.min_by(|a, b| a.value.0.total_cmp(&b.value.0))
    }
}

/// Something that happened after a step, and that charts mark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Milestone {
    pub step: u64,
    pub kind: MilestoneKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MilestoneKind {
    #[default]
    Save,
    HookChange,
}

/// The run's speed, as means over recent steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rates {
    pub step_ns: Option<Mean>,
    pub tokens_per_s: Option<f64>,
    /// The share of the tokens that is padding, where an attention mask tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding_share: Option<f64>,
    pub samples_per_s: Option<f64>,
    /// Forward and backward FLOP/s, without recomputation. It needs a `flops` hook on the root.
    pub flops_per_s: Option<f64>,
    /// `flops_per_s` over the hardware's peak.
    pub utilisation: Option<f64>,
    /// Whether some work is uncounted, so that `flops_per_s` and `utilisation` are lower bounds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lower_bound: bool,
    /// The share of the step that user hooks take.
    pub hook_share: Option<f64>,
    /// The share of the step that stages spend idle.
    pub bubble: Option<f64>,
    /// The idle share of a perfect pipeline: (p − 1) / (m + p − 1) for p stages and m
    /// micro-batches.
    pub ideal_bubble: Option<f64>,
}

/// The mean times of every step since the warm-up and the last change of hooks, trainable
/// parameters or sharding, less each step's `overhead_ns`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Overall {
    pub step_ns: Mean,
    pub phases: BTreeMap<Phase, Mean>,
    /// A single step that took far longer than any other, and is not in the means.
    pub outlier: Option<Step>,
}

/// The mean of a time over several steps, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Mean {
    pub mean: u64,
    /// The standard deviation from step to step.
    pub spread: u64,
    pub count: u32,
}

/// Consecutive steps, reduced so that a spike stays visible.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Bucket {
    pub first_step: u64,
    pub steps: u64,
    pub skipped: u64,
    pub loss: Option<Range>,
    pub grad_norm: Option<Range>,
    pub lr: Option<Range>,
    pub tokens_per_s: Option<Range>,
    pub time_ns: Option<Range>,
}

/// The least, mean and greatest of a figure's finite values in a bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Range {
    pub min: Real,
    pub mean: Real,
    pub max: Real,
    pub count: u64,
}

/// A module's figures for one step, including its children's, over all micro-batches and ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleRow {
    #[serde(flatten)]
    pub info: Arc<ModuleInfo>,
    pub calls: Option<u64>,
    /// The module's FLOPs in the latest sampled step.
    pub flops: Option<Passes>,
    /// Whether something in or below the module is uncounted, so that `flops` is a lower bound.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lower_bound: bool,
    /// The module's mean time in recent samples; where shapes vary, in those with the same FLOPs.
    pub time_ns: Option<Passes>,
    /// Whether `time_ns` includes a share of a fused kernel, and so is an estimate.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
    /// On a module that holds experts: the tokens that each got in the latest sampled step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expert_tokens: Vec<u64>,
    /// The total time in each recent sample, oldest first.
    pub recent_time_ns: Vec<u64>,
    pub memory: Option<Memory>,
    pub numerics: Option<Box<Numerics>>,
    pub traffic: Option<Traffic>,
    pub inputs: Arc<Vec<String>>,
    pub outputs: Arc<Vec<String>>,
    /// The module's own operations, without those of children that have a hook.
    pub ops: Arc<Vec<Op>>,
    /// The module's figures on each of the 16 slowest ranks. A run of one rank lists none.
    pub ranks: Vec<ModuleOnRank>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleOnRank {
    pub rank: u32,
    pub flops: Option<Passes>,
    pub time_ns: Option<Passes>,
}

/// One hook, over all the ranks that hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HookRow {
    /// The same hook has the same id whenever it is attached.
    pub id: u64,
    #[serde(flatten)]
    pub info: Arc<HookInfo>,
    pub calls: Option<u64>,
    /// The time that the hook has taken since it was attached.
    pub cost_ns: Option<u64>,
    /// The share of the step that the hook takes.
    #[serde(default)]
    pub share: Option<f64>,
}

/// One rank: its process, its coordinates, its memory and its time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RankRow {
    pub rank: u32,
    pub pid: u32,
    pub host: String,
    #[serde(flatten)]
    pub coords: RankCoords,
    pub device: Option<Device>,
    pub plan_hash: Option<String>,
    pub bytes: Bytes,
    /// The latest reading of the rank's memory, and the most that any has found resident.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryReading>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_resident: Option<u64>,
    pub peak_at: Option<Moment>,
    /// The rank's time per step in each phase, as a mean over recent steps.
    pub phases: BTreeMap<Phase, u64>,
    pub timeline: Option<Lane>,
}

/// One step on one rank; where the samples allow it, the same step on every rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lane {
    pub step: u64,
    /// The Unix time at which the step began, by the supervisor's clock.
    pub start_ns: u64,
    pub time_ns: u64,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogLine {
    pub at_ns: u64,
    pub rank: Option<u32>,
    pub text: String,
}

/// Ranks that have the same stack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StackGroup {
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub point: StepPoint,
    /// The operation in which the ranks wait for others.
    pub waiting: Option<String>,
    /// The time since the last of these ranks moved.
    pub still_ns: u64,
    /// The stack, outermost frame first.
    pub frames: Vec<Frame>,
    /// The text of the innermost line in the user's own code, or in a worker's if there is one.
    pub code: Option<String>,
    /// The workers of the loader for which the ranks wait.
    pub workers: Vec<WorkerStack>,
    /// Why a stack is missing.
    pub unreadable: Option<String>,
}

/// Where the time of the whole run went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TimeSpent {
    /// The time from the start of the run to its last event.
    pub total_ns: u64,
    /// The time before the first step.
    pub start_up_ns: u64,
    /// The time of all steps by phase, as a mean over ranks. Pauses and whatever follows the last
    /// step are the rest of the total.
    pub phases: BTreeMap<Phase, u64>,
    /// The first rank's time in Python's garbage collection, which is a part of the above.
    pub garbage_ns: Option<u64>,
}

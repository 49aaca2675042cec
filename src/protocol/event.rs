//! What happens in a run, as its sources and its supervisor tell it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Activity, Bytes, Cause, Checksum, Compilation, Excerpt, Exit, Fact, Finding, Gpu, Heartbeats,
    HookInfo, Kernels, MemoryReading, ModuleDetail, ModuleInfo, Outcome, Position, RankCoords,
    Real, Sample, Step, TraceSpan,
};
use crate::error::Failure;

/// An event as the supervisor saw it: the reducer's only input, and one line of a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The Unix time at which the supervisor got the event.
    pub at_ns: u64,
    /// The rank that the event is from or about, or `None` for the supervisor's own events.
    pub rank: Option<u32>,
    pub event: Event,
}

/// Something that happened in a run. On the wire it is `{"hello": {…}}`, `{"log": "…"}` or
/// `"done"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A source's first line.
    Hello(Hello),
    /// What is being trained. The supervisor sends it first, and sources fill in what they learn.
    Run(RunInfo),
    Device(Device),
    /// A Python rank's backend and visible GPUs, sent before its `Device`. It is not recorded.
    Placement(Placement),
    /// A Python rank's coordinates, which it learns after its hello. They replace the hello's.
    Coords(RankCoords),
    /// Replaces the rank's module tree: parents before children, siblings in the model's order.
    Modules(Vec<ModuleInfo>),
    /// Replaces the rank's inventory; hooks of one module are in firing order.
    Hooks(Vec<HookInfo>),
    Status(Status),
    /// A download or a load under way; over once `done` reaches `total` or a step is reported.
    Progress(Progress),
    Report(Box<Report>),
    /// Shapes and operations, sent now and then. Replaces the rank's earlier details.
    Details(Vec<ModuleDetail>),
    /// Replaces the rank's last.
    Compilation(Compilation),
    /// Replaces the rank's last.
    Kernels(Kernels),
    Trace(Vec<TraceSpan>),
    /// A heartbeat, five times a second from a thread of its own. Not recorded.
    Activity(Activity),
    /// The passing of time, which the supervisor sends five times a second. It is not recorded.
    Tick,
    /// A tick and the heartbeats before it, as a recording holds them where they show a stall.
    Heartbeats(Heartbeats),
    Fact(Fact),
    Memory(MemoryReading),
    Checksum(Checksum),
    /// From the launcher, once a second. Not recorded.
    Positions(Vec<Position>),
    /// From the launcher: the lines around a `FILE:LINE` that a fact names.
    Excerpt {
        source: String,
        excerpt: Excerpt,
    },
    /// From the supervisor: a finding whose symptom has gone.
    Past(Box<Finding>),
    Gpus(Vec<Gpu>),
    /// From the supervisor, every few seconds.
    Host(HostReading),
    /// Numbers that the job has logged.
    Scalars(Vec<Scalar>),
    Log(String),
    Reply {
        id: u64,
        outcome: Outcome,
    },
    /// Why the rank is about to fail or abort, where that is known.
    Cause(Cause),
    /// The rank cannot go on. From the supervisor: the run has ended with this error.
    Failed(Failure),
    /// The rank has finished its work. From the supervisor: the run has ended well.
    Done,
    /// The rank's connection has closed. The supervisor sends this after all that the rank sent.
    Disconnected,
    /// The rank's process has ended, as the launcher saw.
    Exited(Exit),
}

impl Event {
    pub fn is_recorded(&self) -> bool {
        !matches!(self, Self::Activity(_) | Self::Tick | Self::Positions(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hello {
    pub version: u32,
    pub source: Source,
    pub rank: u32,
    /// The number of ranks in the job.
    pub world: u32,
    #[serde(flatten)]
    pub coords: RankCoords,
    pub pid: u32,
    pub host: String,
    /// The source's Unix time as it wrote this line, to align the clocks of several hosts.
    pub clock_ns: u64,
    /// The hook kinds that the source can attach.
    pub kinds: Vec<String>,
    /// The commands that the source takes.
    pub verbs: Vec<String>,
    /// The versions of the source's libraries: `libtorch`, or `python`, `torch` and `deepspeed`.
    pub versions: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Engine,
    Python,
}

/// What is being trained and how. `null` is unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunInfo {
    pub name: Option<String>,
    /// The run's folder.
    pub dir: Option<String>,
    /// A Python job's command line, without secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The git commit of the job's code, with `-dirty` if tracked files differ from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// True if dstop came to a job that was already running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub joined: Option<bool>,
    pub model: Option<String>,
    pub precision: Option<String>,
    pub total_steps: Option<u64>,
    pub stages: Option<u32>,
    pub replicas: Option<u32>,
    /// How many ranks split each layer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor: Option<u32>,
    /// How many ranks split each sequence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<u32>,
    /// How many ranks the experts are spread over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert: Option<u32>,
    /// The micro-batches that each replica takes in a step.
    pub micro_batches: Option<u32>,
    /// How parameters are spread over replicas, for example `ZeRO-3`, `DDP` or `FSDP2`.
    pub sharding: Option<String>,
    /// The resolved config, shaped like train.toml, or a Python job's training arguments.
    pub config: Option<serde_json::Value>,
    /// Where each value of the config came from, by `table.key`.
    pub origins: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Device {
    /// The device: `cpu` or `cuda:N`. Ranks of one host that name the same GPU share its peak.
    pub id: String,
    /// The GPU's UUID, which tells apart GPUs of the same `id` where each rank sees other ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    pub name: String,
    pub threads: Option<u32>,
    /// The device's peak FLOP/s. On a CPU it is that of this rank's threads.
    pub peak_flops: Option<u64>,
    pub peak_origin: Option<PeakOrigin>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Placement {
    /// The backend of the default process group, such as `nccl`.
    pub backend: Option<String>,
    /// The rank's `CUDA_VISIBLE_DEVICES`, which the job may have set itself.
    pub visible_devices: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PeakOrigin {
    Datasheet,
    Measured,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Status {
    pub state: State,
    /// Whether ZeRO-3 is on, but `unshard` has taken its hooks off.
    pub unsharded: bool,
    pub resumed_from: Option<u64>,
    /// The shard plan's hash, on which all ranks agree.
    pub plan_hash: Option<String>,
    /// The memory that the rank holds now, since a command can change it while no step runs.
    pub bytes: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Loading,
    Training,
    Paused,
    Generating,
    Validating,
    Saving,
    Finished,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub label: String,
    /// The bytes that have been downloaded or loaded.
    pub done: u64,
    pub total: Option<u64>,
}

/// The name of the engine's scalar for the loss on held-out data.
pub const VALIDATION_LOSS: &str = "validation/loss";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Scalar {
    pub name: String,
    /// The step that the job gave, or else the last that it had finished.
    pub step: u64,
    pub value: Real,
}

/// The supervisor's host. The disk is the one that holds the run's folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostReading {
    /// How busy all of its processors were since the last reading.
    pub cpu_percent: Option<u32>,
    /// The bytes that are available, or fewer where a container allows fewer.
    pub memory_free: Option<u64>,
    pub memory_total: Option<u64>,
    pub disk_free: Option<u64>,
    pub disk_total: Option<u64>,
}

/// Finished steps. A rank sends at most ten reports a second, and one after a command and at exit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Report {
    /// Every step since the last report. From Python, with the rank's own loss, samples and tokens.
    pub steps: Vec<Step>,
    /// The full figures of the last of `steps`. The engine's ranks all sample the same steps.
    pub sample: Option<Sample>,
    /// Samples dropped so far because the queue was full.
    pub dropped: u64,
}

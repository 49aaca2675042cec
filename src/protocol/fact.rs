//! What sources and launchers observe, without advice. `diagnose` draws the findings from it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Activity, Ending, FailedAllocation, Frame, HookInfo, Host, HotLine, NonFinite, Position, Real,
    Recompiled, Retained, SlowStep, SyncLine,
};

/// A fact stands until the same rank sends one that `replaces` it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::EnumTryAs)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    /// The gradient norm was not finite. There is no `origin` if every pass was finite.
    SkippedStep {
        step: u64,
        has_labels: bool,
        origin: Option<NonFiniteOrigin>,
    },
    /// `module` had the first non-finite output, which only the `numerics` hook can tell.
    NonFiniteLoss {
        step: u64,
        loss: Real,
        module: Option<String>,
    },
    /// How many trainable tensors get no gradient, and the first few modules that hold them.
    IdleParameters {
        tensors: usize,
        modules: Vec<IdleModule>,
    },
    /// The same for the tensors that get gradients, are in no optimizer and do not change.
    UnoptimizedParameters {
        tensors: usize,
        modules: Vec<IdleModule>,
    },
    NonFinite(NonFinite),
    /// No gradient was cleared before this many updates in a row. `source` is the update's line.
    StaleGradients {
        step: u64,
        updates: u64,
        source: Option<Frame>,
    },
    EvalMode(TrainedInEvalMode),
    OutOfMemory(Box<FailedAllocation>),
    Retained(Retained),
    /// The lines that took the most time in this many steps, and all garbage collection so far.
    HotLines {
        steps: u64,
        lines: Vec<HotLine>,
        garbage_ns: u64,
    },
    SlowSteps {
        usual_ns: u64,
        steps: Vec<SlowStep>,
    },
    /// The lines that made the host wait for the GPU most often in one step.
    HostSyncs {
        step: u64,
        micro_batches: u64,
        lines: Vec<SyncLine>,
    },
    Recompiles(Vec<Recompiled>),
    /// From the launcher: every rank's position while none moves, and an empty list afterwards.
    Standstill(Vec<Position>),
    /// From the launcher: the ranks that have ended, and the workers that have failed.
    Endings(Vec<Ending>),
    /// From the launcher: the hosts of a job that has several.
    Hosts(Vec<Host>),
    /// From the launcher: the bytes that the host or the job's container has left.
    FreeMemory(u64),
    /// From the launcher: the job has ended after it was told to stop.
    Stopped,
    /// The last attempt to save.
    Checkpoint {
        step: u64,
        error: Option<String>,
    },
    /// For each place that holds the same foreign hook more than once, that hook.
    DuplicateHooks(Vec<CountedHook>),
    /// The newest hook of each place whose foreign hooks keep growing in number.
    GrowingHooks(Vec<CountedHook>),
    /// How many of DeepSpeed's hooks have vanished, and from how many modules.
    LostZeroHooks {
        hooks: u64,
        modules: u64,
        first_module: Option<String>,
    },
    /// The Python agent has turned itself off after an error of its own.
    AgentOff {
        reason: String,
    },
}

impl Fact {
    /// Whether this fact supersedes `earlier`. Non-finite values are kept for each module.
    pub fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::SkippedStep { origin: a, .. }, Self::SkippedStep { origin: b, .. }) => {
                a.as_ref().map(|it| &it.module) == b.as_ref().map(|it| &it.module)
            }
            (Self::NonFiniteLoss { module: a, .. }, Self::NonFiniteLoss { module: b, .. }) => {
                a == b
            }
            _ => std::mem::discriminant(self) == std::mem::discriminant(earlier),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NonFiniteOrigin {
    /// The module that made the value, or `None` if it came from the data.
    pub module: Option<String>,
    pub backward: bool,
    pub micro_batch: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IdleModule {
    pub module: String,
    /// The first few of the module's `tensors`.
    pub parameters: Vec<String>,
    #[serde(default)]
    pub tensors: usize,
    pub steps: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TrainedInEvalMode {
    pub module: String,
    pub step: u64,
    /// The line that put the module into that mode.
    pub source: Option<Frame>,
    /// The number of layers that act differently in that mode, and the first of them.
    pub layers: u64,
    pub first_layer: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CountedHook {
    pub hook: HookInfo,
    pub count: u64,
    /// The number of hooks before it began to grow.
    #[serde(default)]
    pub first_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A collective or a message broke off, so the fault is likely another rank's.
    PeerLost,
    OutOfMemory,
}

/// The state of the step under way at one tick of the supervisor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Heartbeats {
    /// The furthest step that any rank has begun.
    pub step: u64,
    /// The time since the step began, or since the last rank went back to training.
    pub taken_ns: u64,
    pub usual_ns: Option<u64>,
    /// For each connected rank: its number, how long it has been quiet, and its last heartbeat.
    pub ranks: Vec<(u32, u64, Option<Activity>)>,
}

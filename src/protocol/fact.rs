//! What sources and launchers observe, without advice. `diagnose` draws the findings from it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Activity, HookInfo, Real};

/// A fact stands until the same rank sends one that `replaces` it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    /// The gradient norm was not finite. There is no `origin` if every pass was finite.
    SkippedStep { step: u64, has_labels: bool, origin: Option<NonFiniteOrigin> },
    /// `module` had the first non-finite output, which only the `numerics` hook can tell.
    NonFiniteLoss { step: u64, loss: Real, module: Option<String> },
    /// How many trainable tensors get no gradient, and the first few modules that hold them.
    IdleParameters { tensors: usize, modules: Vec<IdleModule> },
    /// The last attempt to save.
    Checkpoint { step: u64, error: Option<String> },
    /// For each place that holds the same foreign hook more than once, that hook.
    DuplicateHooks(Vec<CountedHook>),
    /// The newest hook of each place whose foreign hooks keep growing in number.
    GrowingHooks(Vec<CountedHook>),
    /// How many of DeepSpeed's hooks have vanished, and from how many modules.
    LostZeroHooks { hooks: u64, modules: u64, first_module: Option<String> },
    /// The Python agent has turned itself off after an error of its own.
    AgentOff { reason: String },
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
    pub parameters: Vec<String>,
    pub steps: u64,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// SIGKILL, at a time when the kernel killed a process for want of memory.
    OutOfMemory,
    /// The rank's host has stopped answering.
    Unreachable,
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

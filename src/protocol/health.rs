//! Where the processes of a Python job are, and how they have ended.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{Frame, Phase};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// SIGKILL, at a time when the kernel killed a process for want of memory.
    OutOfMemory,
    /// The rank's host has stopped answering, or its process has gone without a known status.
    Unreachable,
}

impl Exit {
    /// Whether a process ended well, or of a signal that `stop` sends and not while it handled it.
    pub fn is_orderly(self) -> bool {
        let is_of = |signal| self == Self::Signal(signal) || self == Self::Code(128 + signal);
        self == Self::Code(0) || is_of(SIGINT) || is_of(SIGTERM)
    }
}

/// A point in training. All of it is unknown before the job first calls its model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StepPoint {
    /// The step under way, from 1.
    pub step: Option<u64>,
    pub phase: Option<Phase>,
    pub module: Option<String>,
}

impl StepPoint {
    /// Whether this is a part of training itself, where a collective is unlikely to be the odd one.
    pub fn is_in_every_step(&self) -> bool {
        use Phase::{Backward, Forward, Gather, Optimizer, Recompute, Reduce};
        matches!(self.phase, Some(Forward | Backward | Recompute | Optimizer | Gather | Reduce))
    }
}

/// The oldest collective that a rank has begun and not finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Collective {
    pub operation: String,
    pub group: String,
    /// Each group numbers its collectives, and ranks that agree are at the same number.
    pub sequence: u64,
    /// The stack that began the collective. It is empty if C++ did, as for DDP's gradients.
    pub stack: Vec<Frame>,
}

/// Where a rank is now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Position {
    pub rank: u32,
    pub pid: u32,
    #[serde(flatten)]
    pub point: StepPoint,
    pub stack: Vec<Frame>,
    /// Why there is no stack, or none of the loader's workers.
    pub unreadable: Option<String>,
    pub collective: Option<Collective>,
    /// Where the GPU is, if it has yet to finish what the rank has queued.
    pub on_gpu: Option<StepPoint>,
    /// Whether the rank is in a loop that does nothing but test its condition.
    #[serde(default)]
    pub is_spinning: bool,
    /// The time since the rank began a call of its model, a pass, a batch or an update.
    pub still_ns: u64,
    /// Of that time, how long the rank and its children have used next to no processor time.
    pub idle_ns: u64,
    /// Of that time, how long they have neither read, written nor grown in memory.
    pub quiet_ns: u64,
    /// The agent follows the rank's training, so `still_ns` does not merely count from its start.
    pub is_followed: bool,
    /// The rank's heartbeats have stopped, as when native code holds Python's lock.
    pub is_silent: bool,
    /// A signal such as SIGSTOP has stopped the process.
    pub is_suspended: bool,
    /// The workers of the rank's loader that are making a batch.
    pub workers: Vec<WorkerStack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkerStack {
    pub pid: u32,
    pub stack: Vec<Frame>,
}

impl Position {
    /// The operation in which the rank waits for other ranks, if it does.
    pub fn waiting(&self) -> Option<&str> {
        let is_in = |frame: &Frame, file: &str| frame.file.ends_with(file);
        let call = self.stack.iter().find(|it| is_in(it, "/distributed/distributed_c10d.py"));
        let in_ddp = self.stack.last().is_some_and(|it| {
            is_in(it, "/nn/parallel/distributed.py") || is_in(it, "/torch/distributed/utils.py")
        });
        let named =
            self.collective.as_ref().map(|it| &it.operation).or(call.map(|it| &it.function));
        // A rank may begin a collective without waiting for it, and then hang in its own code.
        let is_elsewhere = self.on_gpu.is_none()
            && self.stack.last().is_some_and(|it| !it.is_users() && !it.file.contains("/torch/"));
        let unnamed = in_ddp || matches!(self.point.phase, Some(Phase::Reduce | Phase::AllToAll));
        match named {
            Some(operation) if call.is_some() || !is_elsewhere => Some(operation),
            _ => unnamed.then_some("a collective"),
        }
    }

    /// Whether this is a notebook, a prompt or a Ray worker that waits for its next piece of work.
    pub fn is_between_tasks(&self) -> bool {
        let has = |file: &str, function: &str| {
            self.stack.iter().any(|it| it.file.contains(file) && it.function.starts_with(function))
        };
        let has_prompt =
            has("/ipykernel/", "start") || has("/IPython/", "mainloop") || has("/_pyrepl/", "");
        let runs_input = has("/IPython/", "run_code") || has("", "runcode");
        let is_in_ray = |it: &Frame| it.file.contains("/ray/") && it.function == "main_loop";
        let is_at_old_prompt = self.stack.is_empty()
            && self.unreadable.is_none()
            && !self.is_silent
            && self.is_followed;
        (has_prompt && !runs_input) || is_at_old_prompt || self.stack.last().is_some_and(is_in_ray)
    }

    pub fn is_in_loader(&self) -> bool {
        self.stack.iter().any(|frame| frame.file.ends_with("/torch/utils/data/dataloader.py"))
    }
}

/// One supervisor's share of a job. Under `srun`, several have the same host's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<u32>,
    pub loss: Option<HostLoss>,
}

/// How the first host has lost contact with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostLoss {
    /// Nothing comes from it any more, so it is down or cut off.
    Silent,
    /// Its connection closed without a last message, so dstop was killed there.
    Closed,
}

/// An exception on which a process ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Raised {
    #[serde(rename = "type")]
    pub type_name: String,
    pub message: String,
    pub stack: Vec<Frame>,
    #[serde(flatten)]
    pub point: StepPoint,
    /// A collective broke off, so the fault is likely another rank's.
    pub lost_peer: bool,
    pub out_of_memory: bool,
    /// Unix time.
    pub at_ns: u64,
}

/// How a process of the job has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Ending {
    /// For a worker, the rank that started it.
    pub rank: u32,
    pub pid: u32,
    pub is_worker: bool,
    /// `None` if only a parent that is not watched knows it.
    pub exit: Option<Exit>,
    pub raised: Option<Raised>,
    /// The stack at a fatal signal or at a call of `exit`.
    pub stack: Vec<Frame>,
    /// The point and the stack of the last heartbeat, which is up to a second older than the end.
    pub last_point: StepPoint,
    pub last_stack: Vec<Frame>,
    /// The Unix time at which the process was found gone, or `None` while it is still exiting.
    pub gone_ns: Option<u64>,
    /// The user had asked the job to stop.
    pub after_stop: bool,
}

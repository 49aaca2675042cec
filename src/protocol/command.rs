//! What clients ask of the supervisor, what that asks of ranks, and their answers.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Failure;

/// How many steps a trace covers unless told otherwise.
pub const TRACE_STEPS: u32 = 3;

/// A command and its id. Each rank gets every command in order, and sends one `Event::Reply`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankCommand {
    pub id: u64,
    pub command: Command,
}

/// A command, applied between steps. Before it replies, a rank sends whatever the command changed.
#[derive(
    Clone, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(tag = "verb", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Command {
    Attach {
        kind: String,
        pattern: String,
    },
    /// The kind `all` stands for every user hook.
    Detach {
        kind: String,
        pattern: String,
    },
    Pause,
    /// Takes one step and pauses; answered when that step has been reported.
    Step,
    Resume,
    Unshard,
    Reshard,
    Generate(Generate),
    Freeze {
        pattern: String,
    },
    Unfreeze {
        pattern: String,
    },
    Checkpoint,
    /// Writes the weights as a model's folder. The path is absolute.
    Export {
        dir: PathBuf,
        overwrite: bool,
        /// `fp32`, `bf16` or `fp16`, if not the config's.
        #[serde(default)]
        dtype: Option<String>,
    },
    /// Answered after that many steps, each of which is sent as an `Event::Trace`.
    Trace {
        steps: u32,
    },
    Stop,
}

impl Command {
    /// The name that `Hello::verbs` lists it under.
    pub fn verb(&self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generate {
    pub prompt: String,
    pub tokens: u32,
    /// The sampling temperature; 0 is greedy.
    pub temperature: f64,
    /// Leaves ZeRO-3's hooks on: slow, but works where the whole model would not fit.
    pub sharded: bool,
    /// The prompt is a user's message, for the chat template.
    #[serde(default)]
    pub chat: bool,
}

/// A request from a client: the screen, `ctl` or `ls`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRequest {
    Summary,
    Snapshot,
    /// Answered once the run has changed: with a snapshot the first time, and then with a delta.
    Watch,
    /// Answered once the sources have sent their first inventory.
    Hooks,
    Command {
        ticket: u64,
        command: Command,
    },
    /// Writes a trace of the next steps. The file is an absolute path.
    Trace {
        ticket: u64,
        file: PathBuf,
        steps: u32,
    },
    Abort,
    /// Moves a replay to a frame. A live run ignores it.
    Seek(usize),
}

/// The run's answer is the lowest rank's failure if there is one, else rank 0's answer.
pub type Outcome = Result<Answer, Failure>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    /// One line for people; for `generate`, the new text.
    pub text: String,
    /// The new tokens of `generate`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Vec<i64>>,
}

impl Answer {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), tokens: None }
    }
}

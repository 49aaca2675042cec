//! What each Python process of a job says about its own life, whether or not it is a rank.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Collective, Exit, Fact, Frame, Raised, StepPoint};

/// One line on a process's link to the launcher. A fatal signal adds `faulthandler`'s lines.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcessMessage {
    /// The first line. `rank` is the variable `RANK`, which a rank's children inherit.
    Started {
        pid: u32,
        parent: u32,
        rank: Option<u32>,
    },
    /// The process joins a process group as this rank.
    Rank(u32),
    /// Sent once a second, from the first call of a model or of `init_process_group` on.
    Heartbeat(Box<Heartbeat>),
    /// From rank 0 of a job that may span hosts. The launcher answers with a file.
    Store(Store),
    /// The contents of that file, from any other rank, which has found them in the job's store.
    Invitation(String),
    /// The address and the path of each module.
    Addresses(Vec<(usize, String)>),
    Fact(Box<Fact>),
    Raised(Box<Raised>),
    /// The process has called `exit` with a failure, from this stack.
    ExitCalled(Vec<Frame>),
    /// The last line of a process that no signal has killed.
    Exiting {
        code: Option<i32>,
    },
    /// The process has collected the status of a child that failed.
    ChildEnded {
        pid: u32,
        exit: Exit,
    },
}

/// Where the ranks of a job meet.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Store {
    pub host: String,
    pub port: u16,
    pub world: u32,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Heartbeat {
    /// A count that rises while training goes on, or `None` where training is not followed.
    pub progress: Option<u64>,
    #[serde(flatten)]
    pub point: StepPoint,
    pub stack: Vec<Frame>,
    pub collective: Option<Collective>,
    pub on_gpu: Option<StepPoint>,
    pub is_spinning: bool,
}

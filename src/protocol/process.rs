//! What each Python process of a job says about its own life, whether or not it is a rank.

use schemars::JsonSchema;
use serde::Deserialize;

use super::fact::Exit;

/// One line on a process's link to the launcher.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcessMessage {
    /// The first line. `rank` is the variable `RANK`, which a rank's children inherit.
    Started { pid: u32, parent: u32, rank: Option<u32> },
    /// The process is ending on an exception. `lost_peer` means that another rank ended first.
    Raised { lost_peer: bool },
    /// The process has collected the status of a child that failed.
    ChildEnded { pid: u32, exit: Exit },
}

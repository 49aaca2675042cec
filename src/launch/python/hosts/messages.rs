//! What the supervisors of one job say to each other over the relay.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Event, RankCommand};
use crate::supervisor::launcher::Stop;

/// A host that has been silent for this long is lost, until it connects again.
pub const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Up {
    /// The first message. A member keeps its `id` when it connects again.
    Member {
        id: u64,
        host: String,
    },
    FromRank(u32, Event),
    /// An event from the member's monitor, perhaps about one rank.
    FromMonitor(Option<u32>, Event),
    /// The last message of a member whose part of the job is over.
    Ended,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Down {
    Command(u32, RankCommand),
    Stop(Stop),
    /// The last message. `has_left` means that a joined job goes on unwatched.
    Ended {
        has_left: bool,
    },
}

//! The screen's only link to a run, whether live, recorded or a snapshot.

use std::path::PathBuf;

use crossbeam_channel::{Receiver, Sender};

use crate::profile::{Pulse, Snapshot};
use crate::protocol::{Command, Outcome};

pub struct Feed {
    pub origin: Origin,
    pub updates: Receiver<Update>,
    pub requests: Sender<Request>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Live,
    Recording,
    Snapshot,
}

pub enum Update<S = Box<Snapshot>> {
    /// A live run sends a few snapshots a second at most, and only when something has changed.
    Snapshot(S),
    /// A step number and losses that are newer than the last snapshot.
    Pulse(Pulse),
    /// Where a replay stands, among the recording's frames (from 0).
    Position { frame: usize, frames: usize },
    /// Answers the request with this ticket.
    Reply { ticket: u64, outcome: Outcome },
    /// The supervisor is gone; the last snapshot stays on screen.
    Closed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Command {
        ticket: u64,
        command: Command,
    },
    /// Writes a trace of the next few steps.
    Trace {
        ticket: u64,
        file: PathBuf,
    },
    /// Moves a replay to a frame.
    Seek(usize),
}

//! The screen's only link to a run, whether live, recorded or a snapshot.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use crate::profile::Snapshot;
use crate::protocol::{ClientRequest, Outcome};

pub struct Feed {
    pub origin: Origin,
    pub updates: Receiver<Update>,
    pub requests: Sender<ClientRequest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Live,
    Recording,
    Snapshot,
}

pub enum Update {
    /// A live run gives a snapshot each second in which it has changed, and before a reply.
    Snapshot(Arc<Snapshot>),
    /// Where a replay stands, among the recording's frames (from 0).
    Position { frame: usize, frames: usize },
    /// Answers the request with this ticket.
    Reply { ticket: u64, outcome: Outcome },
    /// The supervisor is gone; the last snapshot stays on screen.
    Closed,
}

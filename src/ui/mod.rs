//! The terminal screen. It draws snapshots and sends requests, and knows nothing else of a run.

use crate::session::feed::Feed;

/// How the user left the screen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The run is over or has been told to stop, or the feed was a file.
    Ended,
    /// The user chose to leave training running, or the terminal went away.
    LeftRunning,
    /// A second Ctrl-C: end the run at once.
    Abort,
}

/// Takes over the terminal until the user leaves, and restores it on every way out.
pub fn run(_feed: Feed) -> anyhow::Result<Exit> {
    todo!()
}

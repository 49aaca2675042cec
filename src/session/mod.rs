//! Launching, supervising, attaching to, recording and replaying runs.

pub mod client;
mod detach;
pub mod feed;
mod home;
mod journal;
pub mod launcher;
mod lines;
mod live;
pub mod plain;
pub mod python;
#[cfg(feature = "engine")]
pub mod ranks;
pub mod recording;
pub mod redact;
pub mod registry;
mod supervisor;
mod suspension;
pub mod viewer;
pub mod wire;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use crossbeam_channel::{Receiver, never, unbounded};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::launcher::{Ending, Kind, Launcher};
use crate::export;
use crate::failure::Failure;

/// How many steps a trace covers unless told otherwise.
pub const TRACE_STEPS: u32 = 3;

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub name: Option<String>,
    pub headless: bool,
    /// An absolute path.
    pub snapshot: Option<PathBuf>,
}

/// Sees a run through, in the foreground or behind a screen. `make` is called only in the
/// process that supervises, so a config is read once.
pub fn start<L: Launcher>(
    options: &RunOptions,
    kind: Kind,
    make: impl FnOnce() -> Result<L, Failure>,
) -> Ending {
    let screen = detach::screen();
    // A supervisor behind a screen has other standard streams than this process.
    let prints_snapshot = options.snapshot.as_deref().is_some_and(|file| {
        export::is_stdout(file) || export::is_stderr(file) || file.as_os_str() == "/dev/tty"
    });
    if screen.is_none() && !options.headless && !prints_snapshot && has_terminal() {
        return detach::start_and_view(kind);
    }
    supervisor::supervise(options, kind, &mut make()?, screen)
}

pub fn has_terminal() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// SIGINT and SIGTERM, which from now on no longer end this process.
fn stop_signals() -> Receiver<i32> {
    let Ok(mut signals) = Signals::new([SIGINT, SIGTERM]) else { return never() };
    let (sender, receiver) = unbounded();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    receiver
}

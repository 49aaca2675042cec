//! Starts a run's supervisor, in this process or behind a screen.

use super::detach;
use super::output::has_terminal;
use crate::error::{Failure, RunResult};
use crate::fs::{is_stderr, is_stdout};
use crate::supervisor::launcher::{Launcher, RunKind};
use crate::supervisor::{self, RunOptions};

/// Runs to the end, in the foreground or behind a screen. `make` is called only in the process that
/// supervises, so a config is read once.
pub fn start<L: Launcher>(
    options: &RunOptions,
    kind: RunKind,
    make: impl FnOnce() -> Result<L, Failure>,
) -> RunResult {
    let screen = detach::screen();
    // A supervisor behind a screen has other standard streams than this process.
    let prints_snapshot = options
        .snapshot
        .as_deref()
        .is_some_and(|file| is_stdout(file) || is_stderr(file) || file.as_os_str() == "/dev/tty");
    if screen.is_none() && !options.headless && !prints_snapshot && has_terminal() {
        return detach::start_and_view(kind);
    }
    supervisor::supervise(options, kind, &mut make()?, screen)
}

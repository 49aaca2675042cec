//! Starts a run's supervisor, in this process or behind a screen.

use super::detach;
use super::flags::{RunFlags, output_file};
use super::output::has_terminal;
use crate::error::{Failure, RunResult};
use crate::fs::{is_stderr, is_stdout};
use crate::supervisor::launcher::{Launcher, RunKind};
use crate::supervisor::{Options, supervise};

/// Runs to the end, in the foreground or behind a screen. `make` is called only in the process that
/// supervises, so a config is read once.
pub fn start<L: Launcher>(
    flags: &RunFlags,
    kind: RunKind,
    make: impl FnOnce() -> Result<L, Failure>,
) -> RunResult {
    let snapshot = flags.snapshot.as_deref().map(output_file).transpose()?;
    let screen = detach::screen();
    // A supervisor behind a screen has other standard streams than this process.
    let prints_snapshot = snapshot
        .as_deref()
        .is_some_and(|file| is_stdout(file) || is_stderr(file) || file.as_os_str() == "/dev/tty");
    if screen.is_none() && !flags.headless && !prints_snapshot && has_terminal() {
        return detach::start_and_view(kind);
    }
    let RunFlags { name, fail_on, on_finding, prometheus, .. } = flags.clone();
    supervise(
        Options { name, snapshot, fail_on, on_finding, prometheus },
        kind,
        &mut make()?,
        screen,
    )
}

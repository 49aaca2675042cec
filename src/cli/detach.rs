//! Starts the supervisor in a session of its own, so that it outlives the terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::process::Stdio;
use std::{env, process};

use super::viewer;
use crate::error::{Failure, RunResult};
use crate::host::process::this_program;
use crate::supervisor::launcher::RunKind;

/// Holds the screen's process id, so that the supervisor's own children can tell to ignore it.
const SCREEN_VARIABLE: &str = "DSTOP_SCREEN";

/// In a process that `start_and_view` made: leaves the terminal and returns the screen's socket.
pub fn screen() -> Option<UnixStream> {
    if env::var(SCREEN_VARIABLE).ok()? != parent_id().to_string() {
        return None;
    }
    let _ = rustix::process::setsid();
    io::stdin().as_fd().try_clone_to_owned().ok().map(UnixStream::from)
}

pub fn start_and_view(kind: RunKind) -> RunResult {
    let failed = |error: io::Error| Failure::run(format!("cannot start the supervisor: {error}"));
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    // The socket takes the supervisor's standard input, so a job's input travels as its output.
    let job_input = match kind {
        RunKind::Ranks => Stdio::null(),
        RunKind::Job if io::stdin().is_terminal() => {
            File::open("/dev/null").map_err(failed)?.into()
        }
        RunKind::Job => io::stdin().as_fd().try_clone_to_owned().map_err(failed)?.into(),
    };
    // Use a file, not a pipe, so that the supervisor can still write after this process has gone.
    let mut errors = tempfile::tempfile().map_err(failed)?;
    let mut supervisor = this_program()
        .env(SCREEN_VARIABLE, process::id().to_string())
        .stdin(OwnedFd::from(theirs))
        .stdout(job_input)
        .stderr(errors.try_clone().map_err(failed)?)
        .spawn()
        .map_err(failed)?;
    if let Some(ending) = viewer::view(ours, Some(kind)) {
        return ending;
    }
    let status = supervisor.wait().map_err(failed)?;
    let mut text = String::new();
    let _ = errors.rewind().and_then(|()| errors.take(1 << 20).read_to_string(&mut text));
    let text = text.trim();
    Err(match (status.code(), text.strip_prefix("error: ")) {
        // The supervisor exited cleanly while this process was suspended.
        (Some(0), _) => return Ok(()),
        (Some(code), None) if text.is_empty() => Failure { code: code as u8, message: text.into() },
        (Some(code), Some(message)) => Failure { code: code as u8, message: message.into() },
        _ => {
            let job = "; the job goes on, and its output is in output.log of the run's folder";
            let job = if kind == RunKind::Job { job } else { "" };
            Failure::run(format!("the supervisor ended unexpectedly ({status}){job}\n{text}"))
        }
    })
}

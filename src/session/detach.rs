//! Starts the supervisor in a session of its own, so that it outlives the terminal.

use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, Stdio};
use std::{env, process};

use super::launcher::{Ending, Kind};
use super::viewer;
use crate::failure::Failure;

/// Holds the screen's process id, so that it means nothing to the supervisor's own children.
const SCREEN_VARIABLE: &str = "DSTOP_SCREEN";

/// This program again, with the same arguments: a user's own binary must reach the same call.
pub fn this_program() -> Command {
    // A file that has been replaced since the start can still be run through /proc.
    let program = env::current_exe().ok().filter(|program| program.exists());
    let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command
}

/// In a process that `start_and_view` made: leaves the terminal and returns the screen's socket.
pub fn screen() -> Option<UnixStream> {
    if env::var(SCREEN_VARIABLE).ok()? != parent_id().to_string() {
        return None;
    }
    let _ = rustix::process::setsid();
    io::stdin().as_fd().try_clone_to_owned().ok().map(UnixStream::from)
}

pub fn start_and_view(kind: Kind) -> Ending {
    let failed = |error: io::Error| Failure::run(format!("cannot start the supervisor: {error}"));
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    // A file, not a pipe: writing to it must stay safe after this process has gone.
    let mut errors = tempfile::tempfile().map_err(failed)?;
    let mut supervisor = this_program()
        .env(SCREEN_VARIABLE, process::id().to_string())
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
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
        // It ended in good order while this process was suspended.
        (Some(0), _) => return Ok(()),
        (Some(code), None) if text.is_empty() => Failure { code: code as u8, message: text.into() },
        (Some(code), Some(message)) => Failure { code: code as u8, message: message.into() },
        _ => Failure::run(format!("the supervisor ended unexpectedly ({status})\n{text}")),
    })
}

//! Starts the supervisor in a session of its own, so that it outlives the terminal.

use std::io::{self, IoSlice, IoSliceMut, IsTerminal, Read, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::process::Stdio;
use std::{env, process};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::viewer;
use crate::error::{Failure, RunResult};
use crate::host::process::this_program;
use crate::supervisor::Screen;
use crate::supervisor::launcher::RunKind;

/// Holds the screen's process id, so that the supervisor's own children can tell to ignore it.
const SCREEN_VARIABLE: &str = "DSTOP_SCREEN";

/// In a process that `start_and_view` made: leaves the terminal and returns the screen.
pub fn screen() -> Option<Screen> {
    if env::var(SCREEN_VARIABLE).ok()? != parent_id().to_string() {
        return None;
    }
    let _ = rustix::process::setsid();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    Some(Screen { input: receive_input(&socket), socket })
}

/// Passes standard input to the supervisor over the socket, which is the supervisor's own stdin.
fn send_input(socket: &UnixStream) -> io::Result<()> {
    let input = io::stdin();
    let descriptors = [input.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !input.is_terminal() {
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

fn receive_input(socket: &UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty()).ok()?;
    let RecvAncillaryMessage::ScmRights(mut sent) = control.drain().next()? else { return None };
    // The clone is close-on-exec, unlike the descriptor that was received.
    sent.next()?.try_clone().ok()
}

pub fn start_and_view(kind: RunKind) -> RunResult {
    let failed = |error: io::Error| Failure::run(format!("cannot start the supervisor: {error}"));
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    send_input(&ours).map_err(failed)?;
    // Use a file, not a pipe, so that the supervisor can still write after this process has gone.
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

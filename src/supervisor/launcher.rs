//! The `Launcher` trait, by which a supervisor starts, stops and watches the sources of its events.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crossbeam_channel::{Sender, TrySendError};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Inbound;
use super::lines::for_each_line;
use crate::error::{Failure, RunResult};
use crate::profile::Profile;
use crate::protocol::{Event, RunInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// dstop's own ranks: all of them connect, and the screen opens once they have loaded.
    Ranks,
    /// The user's own command, which keeps standard output and may never connect.
    Job,
}

/// Why the run is to end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The `stop` verb.
    Verb,
    /// The supervisor got one of the launcher's `signals`.
    Signal(i32),
    /// A second Ctrl-C on the screen.
    Abort,
}

/// Starts and stops a job. Methods run on the supervisor's one thread, so none may block for long.
pub trait Launcher {
    /// What is known of the run beforehand. Its `name` is the default for `--name`.
    fn info(&self) -> RunInfo;

    fn start(&mut self, context: RunContext) -> Result<(), Failure>;

    /// The signals that reach `stop` instead of ending the supervisor.
    fn signals(&self) -> &'static [i32] {
        &[SIGINT, SIGTERM]
    }

    /// Stops the job, or returns false to have the supervisor send the sources a `stop` command.
    fn stop(&mut self, why: Stop) -> bool;

    /// Sees each event of a source before the profile does.
    fn observe(&mut self, _rank: u32, _event: &Event) {}

    /// Called once everything that this source sent has been observed.
    fn disconnected(&mut self, _rank: u32) {}

    /// Called five times a second, when a child process ends, and after `SupervisorLink::wake`.
    fn poll(&mut self, profile: &Profile) -> Option<RunResult>;
}

/// Where a run lives.
#[derive(Clone)]
pub struct RunContext {
    /// Sources connect here and open with a hello.
    pub socket: PathBuf,
    /// A folder that only this user can enter, removed when the run ends.
    pub private: PathBuf,
    /// `dstop-runs/NAME`, as an absolute path.
    pub dir: PathBuf,
    /// If false, the supervisor has no terminal, and children must not inherit its streams.
    pub headless: bool,
    /// Behind a screen, the command's standard input, unless that is the terminal.
    pub input: Option<Arc<OwnedFd>>,
    pub link: SupervisorLink,
}

/// Reaches the supervisor from any thread.
#[derive(Clone)]
pub struct SupervisorLink {
    inbox: Sender<Inbound>,
    supervisor: thread::ThreadId,
    readers: Arc<AtomicUsize>,
}

/// A guard that a thread holds for as long as it may have events to deliver.
pub(super) struct Reading(SupervisorLink);

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.readers.fetch_sub(1, Ordering::SeqCst);
        self.0.wake();
    }
}

impl SupervisorLink {
    pub(super) fn new(inbox: Sender<Inbound>) -> Self {
        Self { inbox, supervisor: thread::current().id(), readers: Arc::default() }
    }

    /// Adds an event to the run; `None` makes it the supervisor's own.
    pub fn event(&self, rank: Option<u32>, event: Event) {
        self.send(Inbound::Event { rank, event });
    }

    pub fn wake(&self) {
        // A full inbox keeps the supervisor awake anyway.
        let _ = self.inbox.try_send(Inbound::Wake);
    }

    /// Turns a stream into log lines, each preceded by the event that `detect` finds in it. The end
    /// of the run waits briefly for the stream to end.
    pub fn capture(
        &self,
        rank: Option<u32>,
        stream: impl Read + Send + 'static,
        detect: fn(&str) -> Option<Event>,
    ) {
        let reading = self.reading();
        thread::spawn(move || {
            for_each_line(stream, |line| {
                let events = detect(&line).into_iter().chain([Event::Log(line)]);
                events.for_each(|event| reading.0.event(rank, event));
            });
            drop(reading);
        });
    }

    /// Sends a message. Returns false once the supervisor has stopped listening.
    pub fn send(&self, message: Inbound) -> bool {
        match self.inbox.try_send(message) {
            Err(TrySendError::Full(message)) if thread::current().id() == self.supervisor => {
                // The supervisor would deadlock on its own full inbox, so send from a thread.
                let inbox = self.inbox.clone();
                thread::spawn(move || inbox.send(message).is_ok());
                true
            }
            Err(TrySendError::Full(message)) => self.inbox.send(message).is_ok(),
            sent => sent.is_ok(),
        }
    }

    pub(super) fn reading(&self) -> Reading {
        self.readers.fetch_add(1, Ordering::SeqCst);
        Reading(self.clone())
    }

    pub(super) fn is_reading(&self) -> bool {
        self.readers.load(Ordering::SeqCst) > 0
    }
}

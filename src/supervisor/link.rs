//! The messages that other threads send to the supervisor, and the link that carries them.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, TrySendError};
use serde::{Deserialize, Serialize};

use super::lines::for_each_line;
use crate::profile::Snapshot;
use crate::protocol::{ClientRequest, Event, Hello, RankCommand};
use crate::transport::wire::ClientResponse;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(u64);

impl PeerId {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Why the run is to end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// The `stop` verb.
    Verb,
    /// The supervisor got one of the launcher's `signals`.
    Signal(i32),
    /// A finding that `--fail-on` names.
    Finding,
    /// A second Ctrl-C on the screen, or a job that does not end after `Finding`.
    Abort,
}

pub enum Inbound {
    Source {
        peer: PeerId,
        hello: Hello,
        orders: Sender<RankCommand>,
    },
    FromSource {
        peer: PeerId,
        event: Event,
    },
    Client {
        peer: PeerId,
        responses: Sender<ClientResponse>,
        writer: JoinHandle<()>,
    },
    Requested {
        peer: PeerId,
        request: ClientRequest,
    },
    Gone {
        peer: PeerId,
    },
    /// A command from the first host's supervisor, which awaits the answer itself.
    Relayed {
        rank: u32,
        order: RankCommand,
    },
    Snapshot(Sender<Arc<Snapshot>>),
    Event {
        rank: Option<u32>,
        event: Event,
    },
    Stop(Stop),
    Wake,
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

//! Screens and scripts. A client gets a snapshot only on request, so an idle one costs nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::journal::Journal;
use super::link::PeerId;
use crate::error::RunResult;
use crate::profile::Snapshot;
use crate::protocol::{ClientRequest, Outcome};
use crate::transport::delta::Delta;
use crate::transport::wire::ClientResponse;

/// How long the end of a run waits for clients to take their last lines.
const CLOSING_WAIT: Duration = Duration::from_secs(2);

/// A client that is owed a reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Requester {
    pub peer: PeerId,
    pub ticket: u64,
}

#[derive(Default)]
pub struct Clients(HashMap<PeerId, Client>);

struct Client {
    responses: Sender<ClientResponse>,
    writer: JoinHandle<()>,
    /// The snapshot that the client holds, against which its next delta is made.
    sent: Option<Arc<Snapshot>>,
    wants_snapshot: bool,
    wants_hooks: bool,
}

impl Clients {
    pub fn add(&mut self, peer: PeerId, responses: Sender<ClientResponse>, writer: JoinHandle<()>) {
        let client =
            Client { responses, writer, sent: None, wants_snapshot: false, wants_hooks: false };
        self.0.insert(peer, client);
    }

    pub fn remove(&mut self, peer: PeerId) {
        self.0.remove(&peer);
    }

    pub fn respond(&mut self, peer: PeerId, response: ClientResponse) {
        if self.0.get(&peer).is_some_and(|client| client.responses.try_send(response).is_err()) {
            self.remove(peer);
        }
    }

    /// Notes what a client waits for. `Snapshot` gets a whole one, whatever the client holds.
    pub fn note(&mut self, peer: PeerId, request: &ClientRequest) {
        let Some(client) = self.0.get_mut(&peer) else { return };
        client.sent.take_if(|_| *request == ClientRequest::Snapshot);
        client.wants_hooks |= *request == ClientRequest::Hooks;
        client.wants_snapshot |= *request != ClientRequest::Hooks;
    }

    /// Answers the clients that wait for a change, or for the first inventory.
    pub fn serve(&mut self, journal: &mut Journal, inventory_known: impl Fn() -> bool) {
        for client in self.0.values_mut() {
            if client.wants_snapshot {
                client.refresh(journal);
            }
            if client.wants_hooks && inventory_known() {
                client.wants_hooks = false;
                let _ =
                    client.responses.try_send(ClientResponse::Hooks(journal.profile.hook_rows()));
            }
        }
    }

    /// Replies after a fresh snapshot, so that a screen sees a command's effect before its reply.
    pub fn reply(&mut self, requester: Requester, outcome: Outcome, journal: &mut Journal) {
        if let Some(screen) = self.0.get_mut(&requester.peer).filter(|it| it.sent.is_some()) {
            screen.refresh(journal);
        }
        self.respond(requester.peer, ClientResponse::Reply { ticket: requester.ticket, outcome });
    }

    pub fn close(self, ending: &RunResult, journal: &mut Journal) {
        let close = |mut client: Client| {
            // Send a last snapshot, which also answers a request that crossed the run's end.
            client.refresh(journal);
            let _ = client.responses.try_send(ClientResponse::Ended(ending.clone()));
            client.writer
        };
        let writers: Vec<_> = self.0.into_values().map(close).collect();
        let deadline = Instant::now() + CLOSING_WAIT;
        while writers.iter().any(|writer| !writer.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Client {
    fn refresh(&mut self, journal: &mut Journal) {
        let snapshot = journal.snapshot();
        let response = match &self.sent {
            Some(sent) if Arc::ptr_eq(sent, &snapshot) => return,
            Some(sent) => ClientResponse::Delta(Delta::new(sent, &snapshot).into()),
            None => ClientResponse::Snapshot(snapshot.clone()),
        };
        if self.responses.try_send(response).is_ok() {
            (self.sent, self.wants_snapshot) = (Some(snapshot), false);
        }
    }
}

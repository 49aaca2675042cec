//! Screens and scripts. A client gets a snapshot only on request, so an idle one costs nothing.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::PeerId;
use super::journal::Journal;
use crate::error::RunResult;
use crate::profile::Situation;
use crate::protocol::Outcome;
use crate::transport::wire::ClientResponse;

/// How long the end of a run waits for clients to take their last lines.
const FAREWELL: Duration = Duration::from_secs(2);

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
    /// For a screen, the journal's version in its last snapshot.
    seen: Option<u64>,
    /// The run's situation at the time of the client's last snapshot.
    shown: Situation,
    wants_snapshot: bool,
    wants_hooks: bool,
}

impl Clients {
    pub fn add(&mut self, peer: PeerId, responses: Sender<ClientResponse>, writer: JoinHandle<()>) {
        let client = Client {
            responses,
            writer,
            seen: None,
            shown: Situation::default(),
            wants_snapshot: false,
            wants_hooks: false,
        };
        self.0.insert(peer, client);
    }

    pub fn remove(&mut self, peer: PeerId) {
        self.0.remove(&peer);
    }

    pub fn respond(&mut self, peer: PeerId, respond: ClientResponse) {
        if self.0.get(&peer).is_some_and(|client| client.responses.try_send(respond).is_err()) {
            self.remove(peer);
        }
    }

    pub fn watch(&mut self, peer: PeerId) {
        if let Some(client) = self.0.get_mut(&peer) {
            client.wants_snapshot = true;
            client.seen.get_or_insert(0);
        }
    }

    pub fn pulse(&mut self, peer: PeerId, journal: &mut Journal) {
        let Some(client) = self.0.get_mut(&peer) else { return };
        if journal.situation().outdates(&client.shown) {
            client.refresh(journal);
        } else {
            let _ = client.responses.try_send(ClientResponse::Pulse(journal.profile().pulse()));
        }
    }

    pub fn want_hooks(&mut self, peer: PeerId) {
        self.0.entry(peer).and_modify(|client| client.wants_hooks = true);
    }

    /// Answers the clients that wait for a change, or for the first inventory.
    pub fn serve(&mut self, journal: &mut Journal, inventory_known: bool) {
        for client in self.0.values_mut() {
            if client.wants_snapshot {
                client.refresh(journal);
            }
            if client.wants_hooks && inventory_known {
                client.wants_hooks = false;
                let _ =
                    client.responses.try_send(ClientResponse::Hooks(journal.profile().hook_rows()));
            }
        }
    }

    /// Replies after a fresh snapshot, so that a screen sees a command's effect before its reply.
    pub fn reply(&mut self, requester: Requester, outcome: Outcome, journal: &mut Journal) {
        self.0.entry(requester.peer).and_modify(|client| client.refresh(journal));
        self.respond(requester.peer, ClientResponse::Reply { ticket: requester.ticket, outcome });
    }

    pub fn close(self, ending: &RunResult, journal: &mut Journal) {
        let farewell = |mut client: Client| {
            // Send a last snapshot, which also answers a request that crossed the run's end.
            client.seen.get_or_insert(0);
            client.refresh(journal);
            let _ = client.responses.try_send(ClientResponse::Ended(ending.clone()));
            client.writer
        };
        let writers: Vec<_> = self.0.into_values().map(farewell).collect();
        let deadline = Instant::now() + FAREWELL;
        while writers.iter().any(|writer| !writer.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Client {
    fn refresh(&mut self, journal: &mut Journal) {
        if self.seen.is_some_and(|seen| seen != journal.version())
            && self.responses.try_send(ClientResponse::Snapshot(journal.snapshot())).is_ok()
        {
            (self.seen, self.wants_snapshot) = (Some(journal.version()), false);
            self.shown = journal.situation();
        }
    }
}

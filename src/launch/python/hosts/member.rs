//! Another host's side of the relay. Nothing here waits for the network.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::discriminant;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::messages::{Down, PATIENCE, Up};
use crate::host::network::host_name;
use crate::protocol::{Event, Fact, RankCommand};
use crate::redact;
use crate::supervisor::launcher::{Stop, SupervisorLink};
use crate::supervisor::{GRACE, Inbound};
use crate::transport::relay::{self, Connection, Invitation, Outgoing};

/// Marks the ids of the leader's commands, which this host's own must not be confused with.
const RELAYED: u64 = 1 << 40;
/// With this many messages unsent, the connection is given up and begun anew.
const MOST_UNSENT: usize = 50_000;
const RETRY: Duration = Duration::from_secs(2);
/// Ranks usually end soon after the first host's, whose dstop has said why. Later they are stuck.
const LED_AFTER_END: Duration = Duration::from_secs(30);
const CLOSING_WAIT: Duration = Duration::from_secs(2);

enum Change {
    Connected(Outgoing<Up>),
    Lost(String),
    Stop(Stop),
    LeaderEnded { has_left: bool },
}

/// The events that describe this host's ranks as they are now, for a leader that has missed them.
#[derive(Default)]
pub struct Descriptions {
    of_ranks: BTreeMap<u32, Vec<Event>>,
    of_monitor: BTreeMap<Option<u32>, Vec<Event>>,
}

impl Descriptions {
    pub fn note_from_rank(&mut self, rank: u32, event: &Event) {
        match event {
            Event::Hello(_) => _ = self.of_ranks.insert(rank, vec![event.clone()]),
            Event::Disconnected => _ = self.of_ranks.remove(&rank),
            _ => self.of_ranks.get_mut(&rank).into_iter().for_each(|known| keep(known, event)),
        }
    }

    pub fn note_from_monitor(&mut self, rank: Option<u32>, event: &Event) {
        if is_for_leader(rank, event) {
            keep(self.of_monitor.entry(rank).or_default(), event);
        }
    }
}

/// Keeps an event in the place of the one that it supersedes, so that their order stays.
fn keep(known: &mut Vec<Event>, event: &Event) {
    use Event::*;
    let old = match event {
        Excerpt { .. } => None,
        Fact(fact) => known.iter_mut().find(|it| matches!(it, Fact(old) if fact.replaces(old))),
        Device(_) | Coords(_) | Modules(_) | Hooks(_) | Status(_) | Details(_) | Compilation(_) => {
            known.iter_mut().find(|it| discriminant(*it) == discriminant(event))
        }
        _ => return,
    };
    match old {
        Some(old) => old.clone_from(event),
        None => known.push(event.clone()),
    }
}

/// The leader judges a standstill itself, from the positions of all hosts.
fn is_for_leader(rank: Option<u32>, event: &Event) -> bool {
    rank.is_some()
        || matches!(
            event,
            Event::Positions(_) | Event::Excerpt { .. } | Event::Fact(Fact::Endings(_))
        )
}

pub struct Member {
    invitation: Invitation,
    link: SupervisorLink,
    changes: Receiver<Change>,
    id: u64,
    outgoing: Option<Outgoing<Up>>,
    leader_ended: Option<Instant>,
    /// The first host has stopped watching a job that goes on.
    pub has_leader_left: bool,
    /// When the job is killed, since the first host may not be there to order it.
    kill_at: Option<Instant>,
    has_complained: bool,
}

impl Member {
    pub fn start(invitation: Invitation, link: SupervisorLink) -> Self {
        let (sender, changes) = unbounded();
        let (own_invitation, own_link) = (invitation.clone(), link.clone());
        thread::spawn(move || stay_connected(&own_invitation, &sender, &own_link));
        let id = RandomState::new().hash_one(std::process::id());
        Self {
            invitation,
            link,
            changes,
            id,
            outgoing: None,
            leader_ended: None,
            has_leader_left: false,
            kill_at: None,
            has_complained: false,
        }
    }

    /// Whether the first host shows this host's ranks, or did so until a moment ago.
    pub fn is_led(&self) -> bool {
        self.outgoing.is_some() || self.leader_ended.is_some_and(|at| at.elapsed() < LED_AFTER_END)
    }

    /// Follows the connection's changes, and returns the leader's order to stop if there is one.
    pub fn poll(&mut self, descriptions: &Descriptions) -> Option<Stop> {
        let address = self.invitation.address.ip();
        while let Ok(change) = self.changes.try_recv() {
            match change {
                Change::Stop(why) => {
                    self.kill_at = (why == Stop::Finding).then(|| Instant::now() + GRACE);
                    return Some(why);
                }
                Change::LeaderEnded { has_left } => {
                    (self.outgoing, self.leader_ended) = (None, Some(Instant::now()));
                    self.has_leader_left = has_left;
                }
                Change::Connected(outgoing) => {
                    outgoing.send(Up::Member { id: self.id, host: host_name() });
                    (self.outgoing, self.has_complained) = (Some(outgoing), false);
                    for (&rank, events) in &descriptions.of_ranks {
                        events.iter().for_each(|event| self.send_from_rank(rank, event));
                    }
                    for (&rank, events) in &descriptions.of_monitor {
                        events.iter().for_each(|event| self.send_from_monitor(rank, event));
                    }
                    self.log(format!(
                        "the first host ({address}) shows and controls the whole job"
                    ));
                }
                Change::Lost(why) => {
                    self.outgoing = None;
                    if !std::mem::replace(&mut self.has_complained, true) {
                        self.log(format!(
                            "no contact with dstop on the first host ({address}): {why}. The job \
                             goes on, and this host shows its own ranks meanwhile"
                        ));
                    }
                }
            }
        }
        self.outgoing.take_if(|outgoing| outgoing.queue.len() > MOST_UNSENT);
        self.kill_at.take_if(|at| Instant::now() >= *at).map(|_| Stop::Abort)
    }

    /// Whether the first host's run has this host's ranks, or had them when either of the two ended.
    pub fn was_led(&self) -> bool {
        self.outgoing.is_some() || self.leader_ended.is_some()
    }

    /// Closes without `Ended`, so that the first host takes these ranks for unseen and not for over.
    pub fn leave(&mut self) {
        if self.outgoing.take().is_some() {
            self.leader_ended = Some(Instant::now());
        }
    }

    pub fn send_from_rank(&self, rank: u32, event: &Event) {
        match event {
            Event::Reply { id, outcome } if id & RELAYED != 0 => {
                let reply = Event::Reply { id: id & !RELAYED, outcome: outcome.clone() };
                self.send(&reply, |event| Up::FromRank(rank, event));
            }
            Event::Reply { .. } | Event::Placement(_) => {}
            _ => self.send(event, |event| Up::FromRank(rank, event)),
        }
    }

    pub fn send_from_monitor(&self, rank: Option<u32>, event: &Event) {
        if is_for_leader(rank, event) {
            self.send(event, |event| Up::FromMonitor(rank, event));
        }
    }

    fn send(&self, event: &Event, wrap: impl FnOnce(Event) -> Up) {
        let Some(outgoing) = &self.outgoing else { return };
        // Only this host knows the secrets in its own environment.
        let mut event = event.clone();
        redact::event(&mut event);
        outgoing.send(wrap(event));
    }

    fn log(&self, line: String) {
        self.link.event(None, Event::Log(line));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(outgoing) = self.outgoing.take() {
            outgoing.send(Up::Ended);
            outgoing.close(Instant::now() + CLOSING_WAIT);
        }
    }
}

fn stay_connected(
    invitation: &Invitation,
    changes: &Sender<Change>,
    link: &SupervisorLink,
) -> Option<()> {
    let tell = |change| changes.send(change).ok().map(|()| link.wake());
    loop {
        let why = match relay::connect(invitation, PATIENCE) {
            Err(error) => error.to_string(),
            Ok(Connection { mut incoming, outgoing, .. }) => {
                tell(Change::Connected(outgoing))?;
                loop {
                    match incoming.receive() {
                        Ok(Down::Command(rank, order)) => {
                            let order = RankCommand { id: order.id | RELAYED, ..order };
                            link.send(Inbound::Relayed { rank, order });
                        }
                        Ok(Down::Stop(why)) => tell(Change::Stop(why))?,
                        Ok(Down::Ended { has_left }) => {
                            return tell(Change::LeaderEnded { has_left });
                        }
                        Err(relay::Lost::Silent) => break "it has fallen silent".into(),
                        Err(relay::Lost::Closed) => break "it has gone".into(),
                    }
                }
            }
        };
        tell(Change::Lost(why))?;
        thread::sleep(RETRY);
    }
}

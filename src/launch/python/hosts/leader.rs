//! The first host's side of the relay: to the supervisor, every other host's rank looks local.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, unbounded};

use super::messages::{Down, PATIENCE, Up};
use crate::host::network::{address_of_job, host_name};
use crate::host::unix_ns;
use crate::protocol::{Ending, Event, Fact, Host, HostLoss, Position, RankCommand};
use crate::supervisor::launcher::{Stop, SupervisorLink};
use crate::supervisor::{Inbound, PeerId};
use crate::transport::relay::{self, Connection, Incoming, Invitation, Lost, Outgoing};

/// Older positions say nothing of where a rank is now.
const POSITIONS_LAST: Duration = Duration::from_secs(3);
const CLOSING_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Members(Arc<Mutex<BTreeMap<u64, Member>>>);

#[derive(Default)]
struct Member {
    host: String,
    ranks: BTreeSet<u32>,
    outgoing: Option<Outgoing<Down>>,
    /// The supervisor's commands for each connected rank.
    orders: BTreeMap<u32, Receiver<RankCommand>>,
    positions: Option<(Instant, Vec<Position>)>,
    endings: Vec<Ending>,
    loss: Option<HostLoss>,
}

pub struct Leader {
    pub invitation: Invitation,
    /// The job goes on after this run.
    pub has_left: bool,
    members: Members,
}

impl Leader {
    pub fn start(store_host: &str, store_port: u16, link: SupervisorLink) -> io::Result<Self> {
        let members = Members::default();
        let shared = members.clone();
        let serve = move |connection| _ = shared.serve(connection, &link);
        let invitation = relay::listen(address_of_job(store_host, store_port)?, PATIENCE, serve)?;
        Ok(Self { invitation, has_left: false, members })
    }

    pub fn has_rank(&self, rank: u32) -> bool {
        self.members.lock().values().any(|member| member.ranks.contains(&rank))
    }

    /// Whether another host's part of the job is still going.
    pub fn has_members(&self) -> bool {
        self.members.lock().values().any(|member| member.outgoing.is_some())
    }

    pub fn send_commands(&self) {
        for member in self.members.lock().values() {
            for (&rank, orders) in &member.orders {
                orders.try_iter().for_each(|order| member.send(Down::Command(rank, order)));
            }
        }
    }

    pub fn stop(&self, why: Stop) {
        self.members.lock().values().for_each(|member| member.send(Down::Stop(why)));
    }

    pub fn positions(&self) -> Vec<Position> {
        let members = self.members.lock();
        let all = members.values().filter_map(|member| member.positions.as_ref());
        all.filter(|it| it.0.elapsed() < POSITIONS_LAST).flat_map(|it| it.1.clone()).collect()
    }

    pub fn endings(&self) -> Vec<Ending> {
        self.members.lock().values().flat_map(|member| member.endings.clone()).collect()
    }

    /// This host and the others, or nothing while no other has joined.
    pub fn hosts(&self, own_ranks: Vec<u32>) -> Vec<Host> {
        let members = self.members.lock();
        let host = |it: &Member| Host {
            name: it.host.clone(),
            ranks: it.ranks.iter().copied().collect(),
            loss: it.loss,
        };
        let own = Host { name: host_name(), ranks: own_ranks, loss: None };
        let own = Some(own).filter(|_| !members.is_empty());
        own.into_iter().chain(members.values().map(host)).collect()
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let all: Vec<_> =
            self.members.lock().values_mut().filter_map(|it| it.outgoing.take()).collect();
        all.iter().for_each(|outgoing| outgoing.send(Down::Ended { has_left: self.has_left }));
        let deadline = Instant::now() + CLOSING_WAIT;
        all.into_iter().for_each(|outgoing| outgoing.close(deadline));
    }
}

impl Member {
    fn send(&self, message: Down) {
        if let Some(outgoing) = &self.outgoing {
            outgoing.send(message);
        }
    }
}

impl Members {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Member>> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// The lock is never held while a message waits for the supervisor, which takes it too.
    fn with<T>(&self, id: u64, change: impl FnOnce(&mut Member) -> T) -> T {
        change(self.lock().entry(id).or_default())
    }

    fn serve(&self, connection: Connection<Down>, link: &SupervisorLink) -> Option<()> {
        let Connection { mut incoming, outgoing, ahead_ns } = connection;
        let Ok(Up::Member { id, host }) = incoming.receive() else { return None };
        // A member that finds its old connection still open tries again once that has timed out.
        self.with(id, |member| {
            member
                .outgoing
                .is_none()
                .then(|| (member.host, member.outgoing, member.loss) = (host, Some(outgoing), None))
        })?;
        let mut peers = BTreeMap::new();
        let lost = self.receive(id, &mut incoming, ahead_ns, &mut peers, link).err();
        peers.into_values().for_each(|peer| _ = link.send(Inbound::Gone { peer }));
        self.with(id, |member| {
            (member.outgoing, member.positions, member.orders) = Default::default();
            member.loss =
                lost.map(|it| if it == Lost::Silent { HostLoss::Silent } else { HostLoss::Closed });
        });
        link.wake();
        Some(())
    }

    fn receive(
        &self,
        id: u64,
        incoming: &mut Incoming,
        ahead_ns: i64,
        peers: &mut BTreeMap<u32, PeerId>,
        link: &SupervisorLink,
    ) -> Result<(), Lost> {
        loop {
            let message = match incoming.receive()? {
                Up::Ended => return Ok(()),
                Up::Member { .. } => None,
                Up::FromRank(rank, Event::Hello(mut hello)) => {
                    // The hello may be an old one, and its age must not be taken for clock skew.
                    hello.clock_ns = unix_ns().wrapping_add_signed(ahead_ns);
                    let (peer, (orders, receiver)) = (PeerId::next(), unbounded());
                    self.with(id, |it| (it.ranks.insert(rank), it.orders.insert(rank, receiver)));
                    peers.insert(rank, peer);
                    Some(Inbound::Source { peer, hello, orders })
                }
                Up::FromRank(rank, Event::Disconnected) => {
                    peers.remove(&rank).map(|peer| Inbound::Gone { peer })
                }
                Up::FromRank(rank, event) => {
                    peers.get(&rank).map(|&peer| Inbound::FromSource { peer, event })
                }
                Up::FromMonitor(_, Event::Positions(positions)) => self.with(id, |member| {
                    member.ranks.extend(positions.iter().map(|it| it.rank));
                    member.positions = Some((Instant::now(), positions));
                    None
                }),
                Up::FromMonitor(_, Event::Fact(Fact::Endings(mut endings))) => {
                    let raised = |it: &mut Ending| {
                        let times =
                            it.raised.iter_mut().map(|it| &mut it.at_ns).chain(&mut it.gone_ns);
                        times.for_each(|time| *time = time.wrapping_add_signed(-ahead_ns));
                    };
                    endings.iter_mut().for_each(raised);
                    self.with(id, |member| member.endings = endings);
                    Some(Inbound::Wake)
                }
                Up::FromMonitor(rank, event) => Some(Inbound::Event { rank, event }),
            };
            message.into_iter().for_each(|message| _ = link.send(message));
        }
    }
}

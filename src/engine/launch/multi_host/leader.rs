//! Rank 0's side of the relay: to the supervisor, every member looks like a local source.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, never, unbounded};

use super::environment::JOIN_TIMEOUT;
use super::pipe::Pipe;
use super::{Down, Join, Place, Up, Welcome, clock, core_sharers, poll_interval};
use crate::engine::ffi::c10d::Store;
use crate::engine::job::Job;
use crate::engine::launch::exit_analysis::Exit;
use crate::error::{Ending, Failure};
use crate::host::unix_ns;
use crate::protocol::{Event, Order};
use crate::supervisor::launcher::{Link, Stop};
use crate::supervisor::{Inbound, PeerId};

/// A member that is silent for less than this is a stall, which may pass.
const UNREACHABLE: Duration = Duration::from_secs(300);
/// How long members get to hear of the end, before the store goes away with this process.
const FAREWELL: Duration = Duration::from_millis(1500);

pub enum News {
    Joined(Welcome),
    Exited(u32, Exit),
    Broken(Failure),
}

/// When dropped, waits briefly for the members to take the ending.
pub struct Leader {
    pub news: Receiver<News>,
    ending: Sender<Ending>,
    finished: Receiver<()>,
}

struct Relay {
    place: Place,
    own: Join,
    run_dir: PathBuf,
    link: Link,
    news: Sender<News>,
    ending: Receiver<Ending>,
    members: BTreeMap<u32, Member>,
}

struct Member {
    join: Join,
    peer: PeerId,
    up: Pipe,
    down: Pipe,
    orders: Receiver<Order>,
    heard: Instant,
}

impl Leader {
    pub fn start(place: Place, job: &Job, link: Link) -> Self {
        let (news_sender, news) = unbounded();
        let (ending, ending_receiver) = bounded(1);
        let (finish, finished) = bounded(1);
        let mut relay = Relay {
            place,
            own: Join::new(job),
            run_dir: job.run_dir.clone(),
            link,
            news: news_sender,
            ending: ending_receiver,
            members: BTreeMap::new(),
        };
        thread::spawn(move || {
            if let Err(error) = relay.run() {
                relay.tell(News::Broken(error.into()));
            }
            let _ = finish.send(());
        });
        Self { news, ending, finished }
    }

    pub fn end(&self, ending: &Ending) {
        let _ = self.ending.try_send(ending.clone());
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.end(&Err(Failure::run("rank 0 ended")));
        let _ = self.finished.recv_timeout(FAREWELL);
    }
}

impl Relay {
    fn run(&mut self) -> anyhow::Result<()> {
        let store = self.place.store()?;
        let (began, mut welcomed, mut told) = (Instant::now(), false, false);
        let ending = loop {
            if !welcomed && self.gather(&store)? {
                welcomed = true;
                self.welcome()?;
            } else if !welcomed && began.elapsed() > JOIN_TIMEOUT {
                let message = format!("{} did not join within 10 minutes", self.missing());
                self.tell(News::Broken(Failure::run(message)));
            } else if !welcomed && !told && began.elapsed() > Duration::from_secs(10) {
                told = true;
                self.link
                    .event(None, Event::Log(format!("waiting for {} to join", self.missing())));
            }
            self.exchange(&store).context("lost contact with the job's store")?;
            let mut pause = poll_interval(self.place.world);
            if !welcomed {
                clock::publish(&store, std::mem::take(&mut pause))?;
            }
            match self.ending.recv_timeout(pause) {
                Err(RecvTimeoutError::Timeout) => {}
                ending => break ending?,
            }
        };
        self.exchange(&store)?;
        for member in self.members.values_mut() {
            member.down.push(&Down::End(ending.clone()))?;
            member.down.flush(&store)?;
        }
        for member in self.members.values() {
            while !member.down.is_drained(&store)? {
                thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// Whether everybody has joined.
    fn gather(&mut self, store: &Store) -> anyhow::Result<bool> {
        for rank in 1..self.place.world {
            if !self.members.contains_key(&rank)
                && let Some(join) = store.get(&Join::key(rank))?
            {
                store.delete(&Join::key(rank))?;
                let join = serde_json::from_slice(&join)
                    .with_context(|| format!("rank {rank} runs another version of dstop"))?;
                self.members.insert(rank, Member::new(join));
            }
        }
        Ok(self.members.len() + 1 == self.place.world as usize)
    }

    fn welcome(&mut self) -> anyhow::Result<()> {
        let difference = |(rank, member): (&u32, &Member)| differ(&self.own, *rank, &member.join);
        if let Some(refusal) = self.members.iter().find_map(difference) {
            self.tell(News::Broken(refusal));
            return Ok(());
        }
        let mut hosts = BTreeMap::<&str, Vec<&Join>>::new();
        for join in self.members.values().map(|member| &member.join).chain([&self.own]) {
            hosts.entry(&join.host).or_default().push(join);
        }
        let welcome = |join: &Join| {
            let neighbours = &hosts[join.host.as_str()];
            Welcome {
                neighbours: neighbours.len() as u32,
                core_sharers: core_sharers(
                    &join.cpu_mask,
                    neighbours.iter().map(|it| &it.cpu_mask[..]),
                ),
                run_dir: self.run_dir.clone(),
                attempt: self.own.token.clone(),
            }
        };
        let own = welcome(&self.own);
        let others: Vec<_> = self.members.values().map(|member| welcome(&member.join)).collect();
        for (member, welcome) in self.members.values_mut().zip(others) {
            member.down.push(&Down::Welcome(welcome))?;
        }
        self.tell(News::Joined(own));
        Ok(())
    }

    fn exchange(&mut self, store: &Store) -> anyhow::Result<()> {
        let mut exits = Vec::new();
        for (&rank, member) in &mut self.members {
            for order in member.orders.try_iter() {
                member.down.push(&Down::Order(order))?;
            }
            member.down.flush(store)?;
            for message in member.up.receive(store)? {
                member.heard = Instant::now();
                exits.extend(member.deliver(rank, message, &self.link).map(|exit| (rank, exit)));
            }
            if member.heard.elapsed() > UNREACHABLE {
                exits.push((rank, Exit::Unreachable));
            }
        }
        exits.into_iter().for_each(|(rank, exit)| self.tell(News::Exited(rank, exit)));
        Ok(())
    }

    fn missing(&self) -> String {
        let missing = (1..self.place.world).filter(|rank| !self.members.contains_key(rank));
        let names: Vec<_> = missing.map(|rank| rank.to_string()).collect();
        match names.len() {
            1 => format!("rank {}", names[0]),
            ..=8 => format!("ranks {}", names.join(", ")),
            count => format!("ranks {} and {} more", names[..8].join(", "), count - 8),
        }
    }

    fn tell(&self, news: News) {
        let _ = self.news.send(news);
        self.link.wake();
    }
}

impl Member {
    fn new(join: Join) -> Self {
        Self {
            peer: PeerId::next(),
            up: Pipe::new(&join.token, "up"),
            down: Pipe::new(&join.token, "down"),
            orders: never(),
            heard: Instant::now(),
            join,
        }
    }

    fn deliver(&mut self, rank: u32, message: Up, link: &Link) -> Option<Exit> {
        let peer = self.peer;
        link.send(match message {
            Up::Said(Event::Hello(mut hello)) => {
                // As if it had taken no time to get here.
                hello.clock_ns = unix_ns().wrapping_add_signed(self.join.ahead_ns);
                let (orders, receiver) = unbounded();
                self.orders = receiver;
                Inbound::Source { peer, hello, orders }
            }
            Up::Said(event) => Inbound::Said { peer, event },
            Up::About(event) => Inbound::Event { rank: Some(rank), event },
            Up::Closed => Inbound::Gone { peer },
            Up::Stop { at_once } => Inbound::Stop(if at_once { Stop::Abort } else { Stop::Verb }),
            Up::Exited(exit) => return Some(exit),
            Up::Alive => return None,
        });
        None
    }
}

/// Ranks with different settings would hang, or train something that nobody asked for.
fn differ(ours: &Join, rank: u32, theirs: &Join) -> Option<Failure> {
    let mut keys = ours.settings.keys().chain(theirs.settings.keys());
    let key = keys.find(|key| ours.settings.get(*key) != theirs.settings.get(*key))?;
    let value = |join: &Join| join.settings.get(key).map_or("not set".into(), ToString::to_string);
    Some(Failure::usage(format!(
        "{key} is {} on rank 0 but {} on rank {rank} ({}); give every host the same config and flags",
        value(ours),
        value(theirs),
        theirs.host
    )))
}

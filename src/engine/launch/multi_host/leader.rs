//! Rank 0's side of the relay: to the supervisor, every member looks like a local source.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, never, unbounded};

use super::environment::JOIN_TIMEOUT;
use super::pipe::Pipe;
use super::{Down, JobInfo, Join, RankEnvironment, Up, clock, core_sharers, poll_interval};
use crate::engine::ffi::c10d::Store;
use crate::engine::job::Job;
use crate::error::{Failure, RunResult};
use crate::host::unix_ns;
use crate::protocol::{Event, Exit, RankCommand};
use crate::supervisor::launcher::{Stop, SupervisorLink};
use crate::supervisor::{Inbound, PeerId};

/// A member silent for this long is unreachable. A shorter silence is a stall, which may pass.
const UNREACHABLE: Duration = Duration::from_secs(300);
/// How long members get to hear of the end, before the store goes away with this process.
const SHUTDOWN_WAIT: Duration = Duration::from_millis(1500);

/// Rank 0's share of the job once all members have joined, or why the job cannot go on.
type RelayEvent = Result<JobInfo, Failure>;

/// The handle of the relay's thread. Dropping it waits briefly for members to receive the result.
pub struct Leader {
    pub events: Receiver<RelayEvent>,
    ending: Sender<RunResult>,
}

struct Relay {
    environment: RankEnvironment,
    own: Join,
    run_dir: PathBuf,
    link: SupervisorLink,
    events: Sender<RelayEvent>,
    ending: Receiver<RunResult>,
    members: BTreeMap<u32, Member>,
}

struct Member {
    join: Join,
    peer: PeerId,
    up: Pipe,
    down: Pipe,
    orders: Receiver<RankCommand>,
    heard: Instant,
}

impl Leader {
    pub fn start(environment: RankEnvironment, job: &Job, link: SupervisorLink) -> Self {
        let (event_sender, events) = unbounded();
        let (ending, ending_receiver) = bounded(1);
        let mut relay = Relay {
            environment,
            own: Join::new(job),
            run_dir: job.run_dir.clone(),
            link,
            events: event_sender,
            ending: ending_receiver,
            members: BTreeMap::new(),
        };
        thread::spawn(move || {
            if let Err(error) = relay.run() {
                relay.notify(Err(error.into()));
            }
        });
        Self { events, ending }
    }

    pub fn end(&self, ending: &RunResult) {
        let _ = self.ending.try_send(ending.clone());
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.end(&Err(Failure::run("rank 0 ended")));
        let deadline = Instant::now() + SHUTDOWN_WAIT;
        while self.events.recv_deadline(deadline).is_ok() {}
    }
}

impl Relay {
    fn run(&mut self) -> anyhow::Result<()> {
        let store = self.environment.store()?;
        let (began, mut all_joined, mut told) = (Instant::now(), false, false);
        let ending = loop {
            if !all_joined && self.gather(&store)? {
                all_joined = true;
                self.job_info()?;
            } else if !all_joined && began.elapsed() > JOIN_TIMEOUT {
                let message = format!("{} did not join within 10 minutes", self.missing());
                self.notify(Err(Failure::run(message)));
            } else if !all_joined && !told && began.elapsed() > Duration::from_secs(10) {
                told = true;
                let line = format!("waiting for {} to join", self.missing());
                self.link.event(None, Event::Log(line));
            }
            self.exchange(&store).context("lost contact with the job's store")?;
            let mut pause = poll_interval(self.environment.world);
            if !all_joined {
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

    /// Registers the members that have newly joined, and returns whether all have.
    fn gather(&mut self, store: &Store) -> anyhow::Result<bool> {
        for rank in 1..self.environment.world {
            if !self.members.contains_key(&rank)
                && let Some(join) = store.get(&Join::key(rank))?
            {
                store.delete(&Join::key(rank))?;
                let join = serde_json::from_slice(&join)
                    .with_context(|| format!("rank {rank} runs another version of dstop"))?;
                self.members.insert(rank, Member::new(join));
            }
        }
        Ok(self.members.len() + 1 == self.environment.world as usize)
    }

    fn job_info(&mut self) -> anyhow::Result<()> {
        let difference = |(rank, member): (&u32, &Member)| differ(&self.own, *rank, &member.join);
        if let Some(refusal) = self.members.iter().find_map(difference) {
            self.notify(Err(refusal));
            return Ok(());
        }
        let mut hosts = BTreeMap::<&str, Vec<&Join>>::new();
        for join in self.members.values().map(|member| &member.join).chain([&self.own]) {
            hosts.entry(&join.host).or_default().push(join);
        }
        let job_info = |join: &Join| {
            let neighbours = &hosts[join.host.as_str()];
            let masks = neighbours.iter().map(|it| &it.cpu_mask[..]);
            JobInfo {
                neighbours: neighbours.len() as u32,
                core_sharers: core_sharers(&join.cpu_mask, masks),
                run_dir: self.run_dir.clone(),
                attempt: self.own.token.clone(),
            }
        };
        let own = job_info(&self.own);
        let others: Vec<_> = self.members.values().map(|member| job_info(&member.join)).collect();
        for (member, job_info) in self.members.values_mut().zip(others) {
            member.down.push(&Down::JobInfo(job_info))?;
        }
        self.notify(Ok(own));
        Ok(())
    }

    fn exchange(&mut self, store: &Store) -> anyhow::Result<()> {
        for (&rank, member) in &mut self.members {
            for order in member.orders.try_iter() {
                member.down.push(&Down::RankCommand(order))?;
            }
            member.down.flush(store)?;
            for message in member.up.receive(store)? {
                member.heard = Instant::now();
                member.deliver(rank, message, &self.link);
            }
            if member.heard.elapsed() > UNREACHABLE {
                self.link.event(Some(rank), Event::Exited(Exit::Unreachable));
            }
        }
        Ok(())
    }

    fn missing(&self) -> String {
        let missing = (1..self.environment.world).filter(|rank| !self.members.contains_key(rank));
        let names: Vec<_> = missing.map(|rank| rank.to_string()).collect();
        match names.len() {
            1 => format!("rank {}", names[0]),
            ..=8 => format!("ranks {}", names.join(", ")),
            count => format!("ranks {} and {} more", names[..8].join(", "), count - 8),
        }
    }

    fn notify(&self, event: RelayEvent) {
        let _ = self.events.send(event);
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

    fn deliver(&mut self, rank: u32, message: Up, link: &SupervisorLink) {
        let peer = self.peer;
        link.send(match message {
            Up::FromSource(Event::Hello(mut hello)) => {
                // Update the timestamp, so that the relay's delay is not taken for clock skew.
                hello.clock_ns = unix_ns().wrapping_add_signed(self.join.ahead_ns);
                let (orders, receiver) = unbounded();
                self.orders = receiver;
                Inbound::Source { peer, hello, orders }
            }
            Up::FromSource(event) => Inbound::FromSource { peer, event },
            Up::About(event) => Inbound::Event { rank: Some(rank), event },
            Up::Closed => Inbound::Gone { peer },
            Up::Stop { at_once } => Inbound::Stop(if at_once { Stop::Abort } else { Stop::Verb }),
            Up::Alive => return,
        });
    }
}

/// Refuses a rank whose settings differ from rank 0's, since the job would hang or train wrongly.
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

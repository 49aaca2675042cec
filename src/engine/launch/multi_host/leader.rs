//! Rank 0's side of the relay: to the supervisor, every member looks like a local source.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, after, bounded, select, unbounded};

use super::environment::JOIN_TIMEOUT;
use super::{Down, INVITATION_KEY, JobInfo, Join, PATIENCE, RankEnvironment, Up, core_sharers};
use crate::engine::job::Job;
use crate::error::{Failure, RunResult};
use crate::host::unix_ns;
use crate::protocol::{Event, Exit};
use crate::supervisor::launcher::{Stop, SupervisorLink};
use crate::supervisor::{Inbound, PeerId};
use crate::text::rank_list;
use crate::transport::relay::{self, Connection, Outgoing};

const REMINDER_AFTER: Duration = Duration::from_secs(10);
/// How long members get to hear of the end.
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
    outgoing: Outgoing<Down>,
}

impl Leader {
    pub fn start(environment: RankEnvironment, job: &Job, link: SupervisorLink) -> Self {
        let (event_sender, events) = unbounded();
        let (ending, ending_receiver) = bounded(1);
        let mut relay = Relay {
            environment,
            own: Join::new(0, job),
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
        // If this process serves the store, the store lasts as long as this function runs.
        let store = self.environment.store()?;
        let ((joined, joins), link) = (unbounded(), self.link.clone());
        let serve = move |connection| _ = serve(connection, &joined, &link);
        let invitation = relay::listen(self.environment.address()?, PATIENCE, serve)?;
        store.set(INVITATION_KEY, &serde_json::to_vec(&invitation)?)?;
        let (reminder, timeout) = (after(REMINDER_AFTER), after(JOIN_TIMEOUT));
        if self.missing().is_none() {
            self.job_info();
        }
        let ending = loop {
            select! {
                recv(joins) -> member => self.admit(member?),
                recv(reminder) -> _ => if let Some(missing) = self.missing() {
                    self.link.event(None, Event::Log(format!("waiting for {missing} to join")));
                },
                recv(timeout) -> _ => if let Some(missing) = self.missing() {
                    self.notify(Err(Failure::run(format!("{missing} did not join within 10 minutes"))));
                },
                recv(self.ending) -> ending => break ending?,
            }
        };
        let members =
            Vec::from_iter(std::mem::take(&mut self.members).into_values().chain(joins.try_iter()));
        members.iter().for_each(|member| member.outgoing.send(Down::End(ending.clone())));
        let deadline = Instant::now() + SHUTDOWN_WAIT;
        members.into_iter().for_each(|member| member.outgoing.close(deadline));
        Ok(())
    }

    fn admit(&mut self, member: Member) {
        let rank = member.join.rank;
        if !(1..self.environment.world).contains(&rank) || self.members.contains_key(&rank) {
            let why =
                format!("rank 0's job has no place for a process that says it is rank {rank}");
            return member.outgoing.send(Down::End(Err(Failure::usage(why))));
        }
        self.members.insert(rank, member);
        if self.missing().is_none() {
            self.job_info();
        }
    }

    fn job_info(&self) {
        let difference = |(rank, member): (&u32, &Member)| differ(&self.own, *rank, &member.join);
        if let Some(refusal) = self.members.iter().find_map(difference) {
            return self.notify(Err(refusal));
        }
        let mut hosts = BTreeMap::<&str, Vec<&Join>>::new();
        for join in self.members.values().map(|member| &member.join).chain([&self.own]) {
            hosts.entry(&join.host).or_default().push(join);
        }
        let attempt = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        let job_info = |join: &Join| {
            let neighbours = &hosts[join.host.as_str()];
            let masks = neighbours.iter().map(|it| &it.cpu_mask[..]);
            JobInfo {
                neighbours: neighbours.len() as u32,
                core_sharers: core_sharers(&join.cpu_mask, masks),
                run_dir: self.run_dir.clone(),
                attempt: attempt.clone(),
            }
        };
        for member in self.members.values() {
            member.outgoing.send(Down::JobInfo(job_info(&member.join)));
        }
        self.notify(Ok(job_info(&self.own)));
    }

    fn missing(&self) -> Option<String> {
        let missing = (1..self.environment.world).filter(|rank| !self.members.contains_key(rank));
        missing.clone().next().map(|_| rank_list(missing))
    }

    fn notify(&self, event: RelayEvent) {
        let _ = self.events.send(event);
        self.link.wake();
    }
}

/// Passes one member's messages to the supervisor, until its connection ends.
fn serve(
    connection: Connection<Down>,
    joined: &Sender<Member>,
    link: &SupervisorLink,
) -> Option<()> {
    let Connection { mut incoming, outgoing, ahead_ns } = connection;
    let Ok(Up::Join(join)) = incoming.receive() else { return None };
    let (rank, peer, mut queue) = (join.rank, PeerId::next(), Some(outgoing.queue.clone()));
    joined.send(Member { join, outgoing }).ok()?;
    let mut has_exited = false;
    while let Ok(message) = incoming.receive() {
        has_exited |= matches!(message, Up::About(Event::Exited(_)));
        link.send(match message {
            Up::FromSource(Event::Hello(mut hello)) => {
                // Update the timestamp, so that the relay's delay is not taken for clock skew.
                hello.clock_ns = unix_ns().wrapping_add_signed(ahead_ns);
                let ((orders, commands), queue) = (unbounded(), queue.take()?);
                thread::spawn(move || {
                    commands.iter().try_for_each(|it| queue.send(Down::RankCommand(it)).ok())
                });
                Inbound::Source { peer, hello, orders }
            }
            Up::FromSource(event) => Inbound::FromSource { peer, event },
            Up::About(event) => Inbound::Event { rank: Some(rank), event },
            Up::Closed => Inbound::Gone { peer },
            Up::Stop { at_once } => Inbound::Stop(if at_once { Stop::Abort } else { Stop::Verb }),
            Up::Join(_) => continue,
        });
    }
    link.send(Inbound::Gone { peer });
    (!has_exited).then(|| link.event(Some(rank), Event::Exited(Exit::Unreachable)))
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

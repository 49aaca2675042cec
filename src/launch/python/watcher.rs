//! What watching a Python job takes, whether dstop has started the job or joined it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::agent;
use super::hosts::leader::Leader;
use super::hosts::member::{Descriptions, Member};
use super::links::{Links, Received};
use super::monitor::Monitor;
use crate::error::Failure;
use crate::host::resources::oom_kills;
use crate::plan::peak::peak_flops;
use crate::profile::Profile;
use crate::protocol::{Device, Event, PeakOrigin, ProcessMessage, RunInfo, State, Store};
use crate::redact;
use crate::supervisor::launcher::{RunContext, Stop};

/// How long this host's ranks get to say who they are, before the rest count as elsewhere.
const LOCAL_RANKS_WAIT: Duration = Duration::from_millis(300);
/// How long the first host waits for the others' last events, which may hold the first cause. It
/// outlasts the time after which `--fail-on` kills a stuck job.
const OTHER_HOSTS_WAIT: Duration = Duration::from_secs(12);

pub struct Watcher {
    pub context: RunContext,
    pub monitor: Monitor,
    /// The job's own link to the supervisor's socket.
    pub socket: PathBuf,
    /// Where the agent has been unpacked.
    pub agent: PathBuf,
    links: Links,
    precision: String,
    steps_done: u64,
    /// The rank that came first, whose device is announced, and the number of ranks.
    pub first_rank: Option<(u32, u32)>,
    backend: Option<String>,
    device_line: String,
    /// Where the job's store is, once rank 0 has said so and until that has been acted on.
    store: Option<(Instant, Store)>,
    /// The text from which `member` was started. A second join first reads that of the first.
    invitation: String,
    member: Option<Member>,
    descriptions: Descriptions,
    ended: Option<Instant>,
}

impl Watcher {
    pub fn new(context: RunContext) -> Result<Self, Failure> {
        let folder = &context.private;
        let unwritable =
            |error| Failure::run(format!("cannot write in {}: {error}", folder.display()));
        // Use a unique link, so that an orphaned job cannot connect to a later run of this name.
        let unique = format!("{:x}", std::process::id());
        let (socket, agent) = (folder.join(&unique), folder.join(format!("agent-{unique}")));
        std::os::unix::fs::symlink(&context.socket, &socket).map_err(unwritable)?;
        agent::unpack(&agent).map_err(unwritable)?;
        let links = Links::listen(&folder.join(unique + "h")).map_err(unwritable)?;
        let mut monitor = Monitor::default();
        monitor.processes.oom_kills = oom_kills();
        Ok(Self {
            context,
            monitor,
            socket,
            agent,
            links,
            precision: String::new(),
            steps_done: 0,
            first_rank: None,
            backend: None,
            device_line: String::new(),
            store: None,
            invitation: String::new(),
            member: None,
            descriptions: Descriptions::default(),
            ended: None,
        })
    }

    pub fn log(&self, line: String) {
        self.context.link.event(None, Event::Log(line));
    }

    pub fn receive(&mut self) {
        let mut received = self.links.receive();
        received.retain(|(_, message)| match message {
            Received::Message(ProcessMessage::Store(store)) => {
                self.store = Some((Instant::now(), store.clone()));
                false
            }
            Received::Message(ProcessMessage::Invitation(text)) => {
                if self.monitor.leader.is_none() && self.invitation != *text {
                    self.invitation.clone_from(text);
                    let start = |it| Member::start(it, self.context.link.clone());
                    self.member = serde_json::from_str(text).ok().map(start);
                }
                false
            }
            _ => true,
        });
        self.monitor.receive(received);
    }

    /// Call this several times a second. Returns the first host's order to stop, if there is one.
    pub fn poll(&mut self, roots: &[u32], profile: &Profile) -> Option<Stop> {
        self.receive();
        self.monitor.look(roots, profile.state() == State::Paused);
        if let Some((_, store)) = self.store.take_if(|it| it.0.elapsed() >= LOCAL_RANKS_WAIT)
            && let Err(error) = self.invite(&store)
        {
            self.log(format!(
                "cannot invite the other hosts, so each shows its own ranks: {error}"
            ));
        }
        self.monitor.leader.iter().for_each(Leader::send_commands);
        self.member.as_mut()?.poll(&self.descriptions)
    }

    /// Rank 0's agent puts the file into the job's store. An empty one ends the ranks' polling.
    fn invite(&mut self, store: &Store) -> io::Result<()> {
        let is_spread = self.monitor.processes.living_ranks().len() < store.world as usize;
        if is_spread && self.monitor.leader.is_none() && self.member.is_none() {
            let link = self.context.link.clone();
            self.monitor.leader = Some(Leader::start(&store.host, store.port, link)?);
        }
        let invitation = self.monitor.leader.as_ref().map(|leader| &leader.invitation);
        let text = invitation.map(serde_json::to_string).transpose()?.unwrap_or_default();
        let unfinished = self.context.private.join("invitation.new");
        fs::write(&unfinished, text)?;
        fs::rename(unfinished, self.context.private.join("invitation"))
    }

    pub fn stop_other_hosts(&self, why: Stop) {
        self.monitor.leader.iter().for_each(|leader| leader.stop(why));
    }

    /// Call this once this host's part of the job is over.
    pub fn awaits_other_hosts(&mut self) -> bool {
        let is_in_time = self.ended.get_or_insert_with(Instant::now).elapsed() < OTHER_HOSTS_WAIT;
        is_in_time && self.monitor.leader.as_ref().is_some_and(Leader::has_members)
    }

    /// A run that ends long after the first host's must still not overwrite that one's snapshot.
    pub fn is_led(&self) -> bool {
        self.member.as_ref().is_some_and(if self.ended.is_some() {
            Member::was_led
        } else {
            Member::is_led
        })
    }

    pub fn has_leader_left(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.has_leader_left)
    }

    /// The run ends, and the job goes on.
    pub fn leave(&mut self) {
        self.ended = Some(Instant::now());
        self.monitor.leave();
        self.monitor.leader.iter_mut().for_each(|leader| leader.has_left = true);
        self.member.iter_mut().for_each(Member::leave);
    }

    pub fn observe(&mut self, rank: u32, event: &Event) {
        self.descriptions.note_from_rank(rank, event);
        self.member.iter().for_each(|member| member.send_from_rank(rank, event));
        let is_elsewhere = || self.monitor.leader.as_ref().is_some_and(|it| it.has_rank(rank));
        match event {
            Event::Hello(_) | Event::Device(_) | Event::Fact(_) if is_elsewhere() => {}
            Event::Hello(hello) => {
                if self.first_rank.is_none_or(|(first, _)| rank == first) {
                    self.first_rank = Some((rank, hello.world));
                }
                self.receive();
                self.monitor.processes.set_rank(hello.pid, rank);
            }
            Event::Placement(placement) => self.backend.clone_from(&placement.backend),
            Event::Fact(fact) => self.monitor.add_excerpts(fact),
            Event::Run(RunInfo { precision: Some(it), .. }) => self.precision.clone_from(it),
            Event::Report(report) => {
                self.steps_done = report.steps.iter().fold(self.steps_done, |n, s| n.max(s.step));
            }
            Event::Device(device) => {
                if let Some(device) = with_datasheet_peak(device, &self.precision) {
                    self.context.link.event(Some(rank), Event::Device(device));
                }
                self.announce(rank, device);
            }
            // The next process of a sweep or a restart continues from this count.
            Event::Disconnected => {
                let file = self.context.private.join("steps-done");
                let _ = fs::write(file, self.steps_done.to_string());
            }
            _ => {}
        }
    }

    pub fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        let events = std::mem::take(&mut self.monitor.events);
        for (rank, event) in &events {
            self.descriptions.note_from_monitor(*rank, event);
            self.member.iter().for_each(|member| member.send_from_monitor(*rank, event));
        }
        events
    }

    /// Says what the first rank trains on, and again if that changes.
    fn announce(&mut self, rank: u32, device: &Device) {
        let who = match self.first_rank {
            Some((first, _)) if first != rank => return,
            Some((_, world @ 2..)) => format!("rank {rank} of {world} trains"),
            _ => "training".into(),
        };
        let backend = self.backend.as_ref().map_or(String::new(), |it| format!(", backend {it}"));
        let line = format!("{who} on {} ({}){backend}", device.id, device.name);
        if line != self.device_line {
            self.log(line.clone());
            self.device_line = line;
        }
    }
}

/// A job's name and its command, and the folder of its script if the command has one.
pub fn describe(command: &[String]) -> (RunInfo, PathBuf) {
    let script = command.iter().find(|word| word.ends_with(".py"));
    // The word may be a whole command line, as after `sh -c`.
    let word = script.or(command.first()).map_or("", String::as_str);
    let name = Path::new(&*redact::text(word)).file_stem().unwrap_or_default().to_owned();
    // Words are redacted one by one, since quoting could split a secret.
    let words: Vec<_> = command.iter().map(|word| redact::text(word)).collect();
    let info = RunInfo {
        name: Some(name.to_string_lossy().into()),
        command: shlex::try_join(words.iter().map(|word| &**word)).ok(),
        ..RunInfo::default()
    };
    (info, script.and_then(|it| Path::new(it).parent()).unwrap_or("".as_ref()).into())
}

/// Adds a GPU's datasheet peak. Measuring it would delay the job and take its memory.
fn with_datasheet_peak(device: &Device, precision: &str) -> Option<Device> {
    let peak = peak_flops(&device.name, precision).filter(|_| device.peak_flops.is_none())?;
    let (peak_flops, peak_origin) = (Some(peak as u64), Some(PeakOrigin::Datasheet));
    Some(Device { peak_flops, peak_origin, ..device.clone() })
}

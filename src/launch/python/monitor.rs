//! Watches the job's processes, and tells the supervisor where they are and how they end.

use super::excerpts::Excerpts;
use super::hosts::leader::Leader;
use super::inspector::Inspector;
use super::links::Received;
use super::positions::{Positions, STILL_NS};
use super::processes::Processes;
use crate::host::resources::available_memory;
use crate::host::unix_ns;
use crate::protocol::{Ending, Event, Exit, Fact, Host, Position, ProcessMessage};

const SECOND_NS: u64 = 1_000_000_000;
/// A long standstill is reported less and less often, since each report is recorded.
const LONGEST_REPORT_GAP_NS: u64 = 30 * SECOND_NS;

#[derive(Default)]
pub struct Monitor {
    pub processes: Processes,
    /// Set on the first host of several, which judges the ranks of all.
    pub leader: Option<Leader>,
    hosts: Vec<Host>,
    positions: Positions,
    inspector: Option<Inspector>,
    excerpts: Excerpts,
    /// The events for the supervisor, each with its rank.
    pub events: Vec<(Option<u32>, Event)>,
    /// A rank stands still where Python cannot act on a SIGINT.
    pub is_stuck_in_native_code: bool,
    endings: Vec<Ending>,
    /// A process has sent more than heartbeats, so the endings are compared before they are due.
    has_news: bool,
    free_memory: u64,
    looked_ns: u64,
    /// During a standstill: the number of ranks, and when it is next reported.
    standstill: Option<(usize, u64)>,
}

impl Monitor {
    pub fn receive(&mut self, all: Vec<(u32, Received)>) {
        let now_ns = unix_ns();
        for (pid, received) in all {
            self.has_news |= !matches!(received, Received::Message(ProcessMessage::Heartbeat(_)));
            if let Some((rank, fact)) = self.processes.apply(pid, received, now_ns) {
                self.tell(Some(rank), fact);
            }
        }
    }

    /// Reads the lines of source that a fact points to.
    pub fn add_excerpts(&mut self, fact: &Fact) {
        self.events.extend(self.excerpts.of(fact).into_iter().map(|event| (None, event)));
    }

    fn tell(&mut self, rank: Option<u32>, fact: Fact) {
        self.add_excerpts(&fact);
        self.events.push((rank, Event::Fact(fact)));
    }

    /// Call this several times a second. The job's processes are `roots` and those below.
    pub fn look(&mut self, roots: &[u32], is_paused: bool) {
        let now_ns = unix_ns();
        let gap_ns = now_ns.abs_diff(self.looked_ns);
        if std::mem::take(&mut self.has_news) || gap_ns >= SECOND_NS {
            self.tell_endings();
        }
        if gap_ns < SECOND_NS || self.processes.by_pid.is_empty() {
            return;
        }
        // After a longer gap the supervisor itself was suspended, and the job may have been.
        if is_paused || gap_ns > 3 * SECOND_NS {
            self.positions.reset();
        }
        self.looked_ns = now_ns;
        self.processes.forget_old(now_ns);
        let inspector = self.inspector.get_or_insert_with(|| Inspector::start(roots.into()));
        if let Ok(inspection) = inspector.results.try_recv() {
            self.positions.take_inspection(inspection, &self.processes);
        }
        let (mut positions, to_read) = self.positions.update(&self.processes, now_ns);
        let still_ns = positions.iter().map(|it| it.still_ns).min().unwrap_or(0);
        let is_in_native_code = |it: &Position| it.is_silent || it.waiting().is_some();
        self.is_stuck_in_native_code =
            still_ns >= 3 * STILL_NS && positions.iter().any(is_in_native_code);
        if still_ns >= SECOND_NS || !to_read.is_empty() {
            _ = inspector.requests.try_send(to_read);
        }
        positions.extend(self.leader.iter().flat_map(Leader::positions));
        positions.sort_by_key(|it| it.rank);
        let still_ns = positions.iter().map(|it| it.still_ns).min().unwrap_or(0);
        // Ranks that die of a standstill, or are stopped in it, leave it as the last thing seen.
        let has_shrunk = self.standstill.is_some_and(|(ranks, _)| positions.len() < ranks);
        let is_frozen = has_shrunk || self.processes.is_stopping;
        let trains = |it: &Position| it.still_ns < STILL_NS && it.point.step.is_some();
        if still_ns < STILL_NS && (!is_frozen || positions.iter().any(trains)) {
            self.end_standstill();
        } else if still_ns >= STILL_NS
            && !is_frozen
            && self.standstill.is_none_or(|(_, due_ns)| now_ns >= due_ns)
        {
            let gap_ns = (still_ns / 20).min(LONGEST_REPORT_GAP_NS);
            self.standstill = Some((positions.len(), now_ns + gap_ns));
            self.tell(None, Fact::Standstill(positions.clone()));
        }
        self.events.push((None, Event::Positions(positions)));
        self.tell_free_memory();
    }

    pub fn command_ended(&mut self, pid: u32, exit: Exit) {
        self.processes.command_ended(pid, exit);
        self.job_ended(exit == Exit::Code(0));
    }

    /// A process of a joined job has gone. Only its parent learns its exit status.
    pub fn note_gone(&mut self, pid: u32) {
        self.has_news |= self.processes.note_gone(pid, unix_ns());
    }

    /// The run ends, and the job goes on.
    pub fn leave(&mut self) {
        self.tell(None, Fact::Stopped);
        self.events.push((None, Event::Positions(Vec::new())));
    }

    pub fn job_ended(&mut self, is_success: bool) {
        self.tell_endings();
        if self.processes.is_stopping {
            self.tell(None, Fact::Stopped);
        } else if is_success {
            self.end_standstill();
        }
        self.events.push((None, Event::Positions(Vec::new())));
    }

    fn end_standstill(&mut self) {
        if self.standstill.take().is_some() {
            self.tell(None, Fact::Standstill(Vec::new()));
        }
    }

    fn tell_endings(&mut self) {
        let mut endings = self.processes.endings();
        if let Some(leader) = &self.leader {
            endings.extend(leader.endings());
            let hosts = leader.hosts(self.processes.ranks());
            if hosts != self.hosts {
                self.hosts.clone_from(&hosts);
                self.tell(None, Fact::Hosts(hosts));
            }
        }
        if endings != self.endings {
            self.endings.clone_from(&endings);
            self.tell(None, Fact::Endings(endings));
        }
    }

    fn tell_free_memory(&mut self) {
        let has_changed = |&free: &u64| free.abs_diff(self.free_memory) > self.free_memory / 20;
        if let Some(free) = available_memory().filter(has_changed) {
            self.free_memory = free;
            self.tell(None, Fact::FreeMemory(free));
        }
    }
}

//! The job's Python processes: which of them are ranks, and how each has ended.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Pid, WaitOptions, waitpid};
use signal_hook::consts::SIGKILL;

use super::agent::without_agent;
use super::faults;
use super::links::Received;
use crate::host::process::{exit_of, or_out_of_memory};
use crate::protocol::{Ending, Exit, Fact, Heartbeat, ProcessMessage};

/// A parent may collect a child's status this long after the child has gone.
const COLLECTED_WITHIN_NS: u64 = 30_000_000_000;
const MOST_ENDINGS: usize = 256;

#[derive(Default)]
pub struct Processes {
    pub by_pid: BTreeMap<u32, Process>,
    pub is_stopping: bool,
    /// How many processes the kernel had killed for want of memory before the job began.
    pub oom_kills: i64,
}

#[derive(Default)]
pub struct Process {
    pub parent: u32,
    pub rank: Option<u32>,
    pub started_ns: u64,
    /// The last heartbeat, and when it came.
    pub heartbeat: Option<(u64, Heartbeat)>,
    /// The path of each module, by its address.
    pub modules: HashMap<usize, String>,
    pub ending: Ending,
    has_said_exit: bool,
    /// Whether dstop came to the process while it ran, and if so how far the agent has got.
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    Outside,
    /// The process will load the agent as soon as it runs any Python.
    Asked,
    Inside,
}

impl Process {
    pub fn has_ended(&self) -> bool {
        self.ending.gone_ns.is_some()
    }

    /// The job may yet catch the `SystemExit` with which it answered an exception.
    fn has_failed(&self) -> bool {
        let ends_on_error =
            self.ending.raised.is_some() && (self.has_said_exit || self.has_ended());
        self.ending.exit.map_or(ends_on_error, |exit| exit != Exit::Code(0))
    }
}

impl Processes {
    /// A process that takes the rank of one that has ended is a restart, or the next of a sweep.
    pub fn set_rank(&mut self, pid: u32, rank: u32) {
        self.by_pid.retain(|_, it| it.rank != Some(rank) || !it.has_ended() || it.has_failed());
        self.by_pid.entry(pid).and_modify(|process| process.rank = Some(rank));
    }

    /// Adds a process that was running before dstop came, unless it is known.
    pub fn add_joined(&mut self, pid: u32, parent: u32, rank: Option<u32>) {
        let process = Process { parent, rank, entry: Some(Entry::Outside), ..Process::default() };
        self.by_pid.entry(pid).or_insert(process);
    }

    pub fn await_agent(&mut self, pid: u32) {
        let process = self.by_pid.get_mut(&pid).filter(|it| it.entry == Some(Entry::Outside));
        process.into_iter().for_each(|process| process.entry = Some(Entry::Asked));
    }

    pub fn has_any_agent(&self) -> bool {
        self.by_pid.values().any(|process| process.entry == Some(Entry::Inside))
    }

    /// Returns whether this is news. An agent that has not said `Exiting` has been killed.
    pub fn note_gone(&mut self, pid: u32, now_ns: u64) -> bool {
        let Some(process) = self.by_pid.get_mut(&pid) else { return false };
        let before = process.ending.clone();
        if process.entry == Some(Entry::Inside) && !process.has_said_exit {
            let killed = or_out_of_memory(Exit::Signal(SIGKILL), self.oom_kills);
            let exit = if killed == Exit::OutOfMemory { killed } else { Exit::Unreachable };
            process.ending.exit.get_or_insert(exit);
        }
        if !process.has_ended() {
            process.apply(Received::Closed, now_ns, self.is_stopping);
        }
        process.ending != before
    }

    /// The first rank of a joined job that is known to have failed, and its exit if that is known.
    pub fn failed_rank(&self) -> Option<(u32, Option<Exit>)> {
        // A stack is sent with a call of `exit` only if its status is a failure.
        let failed =
            self.by_pid.values().filter(|it| it.has_failed() || !it.ending.stack.is_empty());
        let first = failed.filter(|it| it.rank.is_some()).min_by_key(|it| it.ending.gone_ns)?;
        Some((first.rank?, first.ending.exit))
    }

    /// Every rank that this host has or had.
    pub fn ranks(&self) -> Vec<u32> {
        BTreeSet::from_iter(self.by_pid.values().filter_map(|it| it.rank)).into_iter().collect()
    }

    /// Returns a fact that the process has sent, with the rank that it counts for.
    pub fn apply(&mut self, pid: u32, received: Received, now_ns: u64) -> Option<(u32, Fact)> {
        match received {
            Received::Message(ProcessMessage::Started { parent, rank, .. }) => {
                let mut process = Process { parent, started_ns: now_ns, ..Process::default() };
                if let Some(known) =
                    self.by_pid.get(&pid).filter(|it| it.entry.is_some() && !it.has_ended())
                {
                    (process.rank, process.entry) = (known.rank, Some(Entry::Inside));
                }
                self.by_pid.insert(pid, process);
                if let Some(rank) = rank.filter(|_| self.rank_of(parent).is_none()) {
                    self.set_rank(pid, rank);
                }
            }
            Received::Message(ProcessMessage::Rank(rank)) => self.set_rank(pid, rank),
            Received::Message(ProcessMessage::Fact(fact)) => {
                return Some((self.rank_of(pid).unwrap_or(0), *fact));
            }
            Received::Message(ProcessMessage::ChildEnded { pid, exit }) => self.set_exit(pid, exit),
            _ => {
                let is_stopping = self.is_stopping;
                self.by_pid.get_mut(&pid)?.apply(received, now_ns, is_stopping);
            }
        }
        None
    }

    fn set_exit(&mut self, pid: u32, exit: Exit) {
        let exit = or_out_of_memory(exit, self.oom_kills);
        self.by_pid.entry(pid).and_modify(|process| process.ending.exit = Some(exit));
    }

    /// The rank that the process is, or that it works for.
    pub fn rank_of(&self, pid: u32) -> Option<u32> {
        let chain = std::iter::successors(self.by_pid.get(&pid), |it| self.by_pid.get(&it.parent));
        chain.take(self.by_pid.len()).find_map(|process| process.rank)
    }

    /// The living ranks by process id. Until one is known, the oldest process stands for rank 0.
    pub fn living_ranks(&self) -> Vec<(u32, u32)> {
        let living = self.by_pid.iter().filter(|(_, it)| !it.has_ended());
        let mut ranks: Vec<_> =
            living.clone().filter_map(|(&pid, it)| Some((it.rank?, pid))).collect();
        if self.by_pid.values().all(|process| process.rank.is_none()) {
            // A process that has called a model is more likely the rank than its parent is.
            let first = living.min_by_key(|(_, it)| (it.heartbeat.is_none(), it.started_ns));
            ranks.extend(first.map(|(&pid, _)| (0, pid)));
        }
        ranks.sort_unstable();
        ranks
    }

    pub fn forget_old(&mut self, now_ns: u64) {
        let is_old = |it: &Process| {
            it.ending.gone_ns.is_some_and(|at| now_ns.saturating_sub(at) > COLLECTED_WITHIN_NS)
        };
        let has_room = self.by_pid.len() < 4 * MOST_ENDINGS;
        let is_kept = |it: &Process| it.rank.is_some() || (has_room && it.has_failed());
        self.by_pid.retain(|_, process| !is_old(process) || is_kept(process));
    }

    /// Lays the command's failure on the process that explains it, where no parent has said more.
    pub fn command_ended(&mut self, pid: u32, exit: Exit) {
        self.set_exit(pid, exit);
        let has_ranks = self.by_pid.values().any(|process| process.rank.is_some());
        if exit == Exit::Code(0)
            || self.by_pid.values().any(|it| it.rank.is_some() && it.has_failed())
        {
            return;
        }
        let suspects = self
            .by_pid
            .iter()
            .filter(|(_, it)| it.has_ended() && (it.rank.is_some() || !has_ranks));
        let is_silent = |it: &Process| {
            it.ending.exit.is_none() && (!it.has_said_exit || !it.ending.stack.is_empty())
        };
        let suspects = suspects.filter(|(_, it)| it.has_failed() || is_silent(it));
        // A helper that failed long ago is not why the command ended.
        let last_ns = suspects.clone().filter_map(|(_, it)| it.ending.gone_ns).max().unwrap_or(0);
        let recent = suspects.filter(|(_, it)| {
            it.ending.gone_ns >= Some(last_ns.saturating_sub(COLLECTED_WITHIN_NS / 6))
        });
        let first = recent.min_by_key(|(_, it)| {
            (it.ending.raised.as_ref().map_or(u64::MAX, |it| it.at_ns), it.ending.gone_ns)
        });
        let Some((&pid, process)) = first else { return };
        if !process.has_failed() {
            // A shell reports a signal as 128 plus its number.
            let exit = match exit {
                Exit::Code(code @ 129..160) => Exit::Signal(code - 128),
                _ if process.has_said_exit => exit,
                _ => Exit::Unreachable,
            };
            self.set_exit(pid, exit);
        }
        self.by_pid.entry(pid).and_modify(|process| _ = process.rank.get_or_insert(0));
    }

    /// The ranks that have ended or raised, and the workers that have failed.
    pub fn endings(&self) -> Vec<Ending> {
        let ending = |(&pid, process): (&u32, &Process)| {
            let is_worker = process.rank.is_none();
            let is_listed = process.has_failed() || (!is_worker && process.has_ended());
            let rank = self.rank_of(pid).filter(|_| is_listed)?;
            let mut ending = Ending { rank, pid, is_worker, ..process.ending.clone() };
            if let Some((_, last)) = process.heartbeat.as_ref().filter(|_| process.has_failed()) {
                (ending.last_point, ending.last_stack) = (last.point.clone(), last.stack.clone());
            }
            Some(ending)
        };
        let mut endings: Vec<_> = self.by_pid.iter().filter_map(ending).collect();
        endings.sort_by_key(|it| (it.is_worker, it.gone_ns.unwrap_or(u64::MAX)));
        endings.truncate(MOST_ENDINGS);
        endings
    }

    /// Reads the exits of ranks that have become dstop's children. Returns whether all are known.
    pub fn collect_ranks(&mut self) -> bool {
        let is_alive = |pid| self.by_pid.get(&pid).is_some_and(|it| !it.has_ended());
        let open =
            self.by_pid.iter().filter(|(_, it)| it.rank.is_some() && it.ending.exit.is_none());
        // The rank's own parent reports a failure before it ends.
        let open: Vec<_> =
            open.map(|(&pid, it)| (pid, is_alive(pid) || is_alive(it.parent))).collect();
        let mut all_known = true;
        for (pid, may_be_reported) in open {
            match waitpid(Pid::from_raw(pid as i32), WaitOptions::NOHANG) {
                Ok(Some((_, it))) => self.set_exit(pid, exit_of(ExitStatus::from_raw(it.as_raw()))),
                Ok(None) => all_known = false,
                Err(_) => all_known &= !may_be_reported,
            }
        }
        all_known
    }

    /// A rank that, after `stop`, ended neither well, nor of its signal, nor for want of a peer.
    pub fn failed_while_stopping(&self) -> Option<(u32, Exit)> {
        let lost_peer = |it: &Ending| it.raised.as_ref().is_some_and(|raised| raised.lost_peer);
        let endings = self.endings().into_iter().filter(|it| it.after_stop && !it.is_worker);
        let mut exits =
            endings.filter(|it| !lost_peer(it)).filter_map(|it| Some((it.rank, it.exit?)));
        exits.find(|&(_, exit)| !exit.is_orderly())
    }
}

impl Process {
    fn apply(&mut self, received: Received, now_ns: u64, is_stopping: bool) {
        let ending = &mut self.ending;
        ending.after_stop = is_stopping;
        match received {
            Received::Message(ProcessMessage::Heartbeat(beat)) => {
                let before = self.heartbeat.as_ref().and_then(|(_, last)| last.point.step);
                if beat.point.step > before && ending.exit.is_none() && !self.has_said_exit {
                    // Training goes on, so the job has caught its `SystemExit`.
                    (ending.raised, ending.stack) = (None, Vec::new());
                }
                self.heartbeat = Some((now_ns, *beat));
            }
            Received::Message(ProcessMessage::Addresses(paths)) => {
                self.modules = HashMap::from_iter(paths)
            }
            Received::Message(ProcessMessage::Raised(raised)) => ending.raised = Some(*raised),
            Received::Message(ProcessMessage::ExitCalled(stack)) => ending.stack = stack,
            Received::Message(ProcessMessage::Exiting { code }) => {
                (self.has_said_exit, ending.exit) = (true, ending.exit.or(code.map(Exit::Code)));
            }
            Received::Message(_) => {}
            Received::Fault(line) => match faults::signal(&line) {
                Some(signal) => {
                    (ending.exit, ending.stack) = (Some(Exit::Signal(signal)), Vec::new())
                }
                None => _ = ending.stack.splice(..0, without_agent(faults::frame(&line))),
            },
            Received::Closed => (ending.gone_ns, self.modules) = (Some(now_ns), HashMap::new()),
        }
    }
}

//! Whether each rank's process is alive, where it was last seen, and how long its step has taken.

use std::collections::{BTreeMap, VecDeque};

use super::series::push_bounded;
use crate::error::Failure;
use crate::protocol::{Activity, Cause, Event, Exit, Heartbeats, Record, State};

pub const MAX_RANKS: usize = 65_536;
/// A longer gap between ticks means that the supervisor was suspended, and the ranks may have been.
const LONGEST_TICK_GAP_NS: u64 = 2_000_000_000;
const RECENT_STEPS: usize = 15;
const OUTPUT_LINES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Liveness {
    pub processes: BTreeMap<u32, Process>,
    pub tick_ns: u64,
    /// The latest heartbeats. They change only at a tick, so a recording can skip those in between.
    pub heartbeats: Heartbeats,
    pub step: u64,
    pub step_began_ns: u64,
    pub last_reported_step: u64,
    pub recent_step_ns: VecDeque<u64>,
    /// Whether a rank has vanished. Ticks are then ignored, since its peers' waiting is no stall.
    pub rank_vanished: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub connected: bool,
    pub heard_ns: Option<u64>,
    pub state: State,
    pub done: bool,
    /// The step under way, by heartbeats or reports, whichever is further.
    pub step: u64,
    /// The last heartbeat, or `None` for a source that sends no heartbeats.
    pub activity: Option<Activity>,
    /// The last lines of output since the rank completed a step.
    pub output: VecDeque<String>,
    pub cause: Option<Cause>,
    pub failure: Option<Failure>,
    pub exit: Option<Exit>,
    /// When the rank failed or exited, whichever came first.
    pub ended_ns: Option<u64>,
}

impl Liveness {
    pub(super) fn apply(&mut self, &Record { at_ns, rank, ref event }: &Record) {
        match (event, rank) {
            (Event::Tick, None) => self.tick(at_ns),
            (Event::Heartbeats(heartbeats), None) => self.heartbeats = heartbeats.clone(),
            (_, Some(rank)) if (rank as usize) < MAX_RANKS => self.hear(rank, event, at_ns),
            _ => {}
        }
    }

    fn hear(&mut self, rank: u32, event: &Event, at_ns: u64) {
        let process = self.processes.entry(rank).or_default();
        // These events come from the launcher or the supervisor, and do not show the rank is alive.
        if !matches!(event, Event::Log(_) | Event::Exited(_) | Event::Disconnected) {
            process.heard_ns = Some(at_ns);
        }
        let mut begun = 0;
        match event {
            // A job that restarts its ranks counts its steps anew.
            Event::Hello(_) => {
                (self.rank_vanished, self.step, self.last_reported_step) = (false, 0, 0);
                (process.connected, process.done, process.failure) = (true, false, None);
                (process.state, process.step, process.activity) = Default::default();
            }
            Event::Status(status) => process.state = status.state,
            Event::Activity(activity) => {
                (begun, process.activity) = (activity.step, Some(activity.clone()));
            }
            Event::Report(report) if let Some(last) = report.steps.last() => {
                begun = last.step.saturating_add(1);
                if begun > process.step {
                    (process.output, process.cause) = Default::default();
                }
                if last.step > self.last_reported_step {
                    self.last_reported_step = last.step;
                    push_bounded(&mut self.recent_step_ns, last.time_ns, RECENT_STEPS);
                }
            }
            Event::Log(line) => push_bounded(&mut process.output, line.clone(), OUTPUT_LINES),
            Event::Cause(cause) if process.failure.is_none() => process.cause = Some(*cause),
            Event::Failed(failure) => _ = process.failure.get_or_insert_with(|| failure.clone()),
            Event::Done => process.done = true,
            Event::Exited(exit) => _ = process.exit.get_or_insert(*exit),
            Event::Disconnected => {
                process.connected = false;
                self.rank_vanished |= !process.has_reported_its_end();
            }
            _ => {}
        }
        if process.failure.is_some() || process.exit.is_some() {
            process.ended_ns.get_or_insert(at_ns);
        }
        process.step = process.step.max(begun);
        if begun > self.step {
            (self.step, self.step_began_ns) = (begun, at_ns);
        }
    }

    fn tick(&mut self, at_ns: u64) {
        let gap_ns = at_ns.abs_diff(std::mem::replace(&mut self.tick_ns, at_ns));
        if self.rank_vanished {
            return;
        }
        let connected = self.processes.iter().filter(|(_, process)| process.connected);
        let trains = |it: &Process| it.state == State::Training && !it.has_reported_its_end();
        if gap_ns > LONGEST_TICK_GAP_NS || !connected.clone().all(|(_, it)| trains(it)) {
            self.step_began_ns = at_ns;
        }
        let mut times = Vec::from(self.recent_step_ns.clone());
        times.sort_unstable();
        let ranks = connected.map(|(&rank, it)| (rank, self.quiet_ns(it), it.activity.clone()));
        self.heartbeats = Heartbeats {
            step: self.step,
            taken_ns: at_ns.saturating_sub(self.step_began_ns),
            usual_ns: times.get(times.len() / 2).copied(),
            ranks: ranks.collect(),
        };
    }

    /// How long before the last tick the process was last heard; 0 if it never was.
    pub fn quiet_ns(&self, process: &Process) -> u64 {
        process.heard_ns.map_or(0, |heard_ns| self.tick_ns.saturating_sub(heard_ns))
    }
}

impl Process {
    pub fn ran_out_of_memory(&self) -> bool {
        self.cause == Some(Cause::OutOfMemory) || self.exit == Some(Exit::OutOfMemory)
    }

    pub fn has_reported_its_end(&self) -> bool {
        self.done || self.failure.is_some()
    }
}

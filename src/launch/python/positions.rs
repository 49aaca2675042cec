//! Where each rank is, and for how long it has not moved.

use std::collections::{HashMap, HashSet};

use super::agent::without_agent;
use super::inspector::Inspection;
use super::processes::{Entry, Process, Processes};
use crate::host::process_tree::Usage;
use crate::host::python_stacks::OutsideStack;
use crate::protocol::{Frame, Position, WorkerStack};

/// A rank that has missed two heartbeats is read from outside.
const SILENCE_NS: u64 = 2_500_000_000;
/// A rank that has not moved for this long is looked at more closely.
pub const STILL_NS: u64 = 3_000_000_000;
const MOST_WORKERS: usize = 32;
/// Below these rates, a process only polls or logs: a share of a core, and bytes a second.
const BUSY_SHARE: f64 = 0.1;
const LEAST_IO_RATE: f64 = 32e3;
const LEAST_GROWTH_RATE: f64 = 1e6;

#[derive(Default)]
pub struct Positions {
    by_pid: HashMap<u32, Movement>,
    inspection: Inspection,
}

/// When a rank last moved, last used the processor, and last read, wrote or grew.
#[derive(Default)]
struct Movement {
    moved_ns: u64,
    busy_ns: u64,
    active_ns: u64,
    progress: Option<u64>,
    /// The modules seen at this `progress`. A slow pass moves on to new ones, and a loop does not.
    modules: HashSet<Option<String>>,
    /// The last stack of a joined rank whose training is not followed.
    stack: Vec<Frame>,
}

impl Positions {
    /// Starts every rank's clock anew, as after a pause.
    pub fn reset(&mut self) {
        self.by_pid.clear();
    }

    pub fn take_inspection(&mut self, new: Inspection, processes: &Processes) {
        let old = std::mem::replace(&mut self.inspection, new);
        let Inspection { at_ns, usage, .. } = &self.inspection;
        let seconds = at_ns.saturating_sub(old.at_ns) as f64 / 1e9;
        let owner = |pid: u32| {
            let chain = std::iter::successors(Some(pid), |pid| Some(usage.get(pid)?.parent));
            chain.take(usage.len()).find(|pid| self.by_pid.contains_key(pid))
        };
        let owners: Vec<_> =
            usage.iter().map(|(&pid, now)| (owner(pid), old.usage.get(&pid), now)).collect();
        for (pid, movement) in &mut self.by_pid {
            // Before it trains, a rank may be waiting for a process that has yet to become one.
            let trains = processes
                .by_pid
                .get(pid)
                .and_then(|it| it.heartbeat.as_ref()?.1.progress)
                .is_some();
            let own = owners.iter().filter(|(owner, ..)| owner.map_or(!trains, |it| it == *pid));
            let rate = |figure: fn(&Usage) -> u64| {
                let rise = |&(_, old, new): &(_, Option<&Usage>, _)| {
                    figure(new).saturating_sub(old.map_or(0, figure))
                };
                own.clone().map(rise).sum::<u64>() as f64 / seconds
            };
            // A rank whose usage is unknown must not be taken for idle.
            if !usage.contains_key(pid) || rate(|it| it.cpu_ns) > BUSY_SHARE * 1e9 {
                movement.busy_ns = *at_ns;
            }
            if rate(|it| it.io_bytes) > LEAST_IO_RATE || rate(|it| it.resident) > LEAST_GROWTH_RATE
            {
                movement.active_ns = *at_ns;
            }
        }
    }

    /// Returns the positions, and the processes whose stacks should be read from outside next.
    pub fn update(&mut self, processes: &Processes, now_ns: u64) -> (Vec<Position>, Vec<u32>) {
        let ranks = processes.living_ranks();
        self.by_pid.retain(|pid, _| ranks.iter().any(|it| it.1 == *pid));
        let mut to_read = Vec::new();
        let position = |(rank, pid)| {
            let process = &processes.by_pid[&pid];
            let mut position = Position { rank, pid, ..self.of_heartbeat(pid, process, now_ns) };
            let is_still = position.still_ns >= STILL_NS;
            let is_joined = process.entry.is_some();
            if position.is_silent || (process.heartbeat.is_none() && (is_still || is_joined)) {
                to_read.push(pid);
                self.read_from_outside(&mut position, process);
            }
            if is_joined && !position.is_followed {
                self.follow_stack(&mut position, process, now_ns);
            }
            if is_still && position.is_in_loader() {
                let is_worker = |(_, it): &(_, &Process)| it.parent == pid && !it.has_ended();
                let workers = processes.by_pid.iter().filter(is_worker).take(MOST_WORKERS);
                workers.for_each(|(&worker, _)| {
                    to_read.push(worker);
                    self.add_worker(&mut position, worker);
                });
            }
            position
        };
        (ranks.iter().copied().map(position).collect(), to_read)
    }

    fn of_heartbeat(&mut self, pid: u32, process: &Process, now_ns: u64) -> Position {
        let movement = self
            .by_pid
            .entry(pid)
            .or_insert_with(|| Movement { moved_ns: now_ns, ..Movement::default() });
        let mut position = Position::default();
        if let Some((heard_ns, beat)) = &process.heartbeat {
            if std::mem::replace(&mut movement.progress, beat.progress) != beat.progress {
                movement.modules.clear();
            }
            if movement.modules.insert(beat.point.module.clone()) {
                movement.moved_ns = movement.moved_ns.max(*heard_ns);
            }
            position.is_followed = beat.progress.is_some();
            position.is_spinning = beat.is_spinning;
            (position.point, position.stack) = (beat.point.clone(), beat.stack.clone());
            (position.collective, position.on_gpu) = (beat.collective.clone(), beat.on_gpu.clone());
            position.is_silent = now_ns.saturating_sub(*heard_ns) > SILENCE_NS;
        }
        let since = |at_ns: u64| now_ns.saturating_sub(at_ns.max(movement.moved_ns));
        (position.still_ns, position.idle_ns) = (since(0), since(movement.busy_ns));
        position.quiet_ns = since(movement.active_ns);
        position.is_suspended = position.is_silent || process.heartbeat.is_none();
        position.is_suspended &= self.inspection.usage.get(&pid).is_some_and(|it| it.is_suspended);
        position
    }

    /// A joined rank has moved if its stack has changed. The same stack twice proves no standstill,
    /// unless the rank has also failed to load the agent that it was asked to.
    fn follow_stack(&mut self, position: &mut Position, process: &Process, now_ns: u64) {
        position.is_followed = process.entry == Some(Entry::Asked);
        let Some(movement) = self.by_pid.get_mut(&position.pid) else { return };
        let before = std::mem::replace(&mut movement.stack, position.stack.clone());
        if !before.is_empty() && before != position.stack && !position.is_spinning {
            movement.moved_ns = now_ns;
            (position.still_ns, position.idle_ns, position.quiet_ns) = (0, 0, 0);
        }
    }

    /// The last heartbeat of a silent rank came from before it stopped, so it is not used.
    fn read_from_outside(&self, position: &mut Position, process: &Process) {
        (position.stack, position.point) = Default::default();
        let Some(stack) = self.stack_of(position.pid, position) else { return };
        position.stack = without_agent(stack.frames.clone());
        let mut modules = stack.modules.iter().filter_map(|it| process.modules.get(it));
        position.point.module = modules.next_back().cloned();
    }

    fn add_worker(&self, position: &mut Position, pid: u32) {
        let Some(stack) = self.stack_of(pid, position) else { return };
        // A forked worker's stack begins with the frames of its parent at the fork.
        let Some(start) = stack.frames.iter().rposition(|it| it.function == "_worker_loop") else {
            return;
        };
        let stack = without_agent(stack.frames[start..].to_vec());
        let is_idle = stack.get(1).is_none_or(|it| it.file.ends_with("/multiprocessing/queues.py"));
        position.workers.extend((!is_idle).then_some(WorkerStack { pid, stack }));
    }

    /// If the stack could not be read, the position says why.
    fn stack_of(&self, pid: u32, position: &mut Position) -> Option<&OutsideStack> {
        let read = self.inspection.stacks.get(&pid)?.as_ref();
        read.inspect_err(|&why| position.unreadable = Some(why.clone())).ok()
    }
}

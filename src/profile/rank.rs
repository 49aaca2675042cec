//! What is known of one rank. Its figures always refer to its present tree and inventory:
//! whatever a change makes stale is dropped at that change.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::series::push_bounded;
use super::tree::Tree;
use super::window::{KINDS, Tick, Window};
use super::{hooks, stats};
use crate::protocol::{
    Device, Hello, HookInfo, ModuleDetail, ModuleInfo, Owner, Report, Sample, Source, Status, Step,
};

/// How far a rank's reports may run ahead of the slowest rank's before its oldest are lost.
const STEPS_AHEAD: usize = 4096;

#[derive(Clone)]
pub struct Rank {
    pub hello: Hello,
    /// The supervisor's clock minus the rank's, with the hello's time in transit.
    pub lag_ns: i64,
    pub device: Option<Device>,
    pub status: Status,
    pub tree: Arc<Tree>,
    pub hooks: Vec<HookInfo>,
    pub hook_ids: Vec<u64>,
    /// For each module, which of `KINDS` are on it.
    hooked: Vec<[bool; KINDS.len()]>,
    pub step: u64,
    /// Its steps that some other rank has yet to report.
    pub ahead: VecDeque<Step>,
    pub latest: Option<Sample>,
    pub window: Window,
    pub details: Vec<ModuleDetail>,
    pub dropped: u64,
    pub ended: bool,
}

impl Rank {
    pub fn new(hello: Hello, lag_ns: i64) -> Self {
        Self {
            hello,
            lag_ns,
            device: None,
            status: Status::default(),
            tree: Arc::default(),
            hooks: Vec::new(),
            hook_ids: Vec::new(),
            hooked: Vec::new(),
            step: 0,
            ahead: VecDeque::new(),
            latest: None,
            window: Window::default(),
            details: Vec::new(),
            dropped: 0,
            ended: false,
        }
    }

    /// A Python job goes on after one rank's agent has turned itself off.
    pub fn is_awaited(&self) -> bool {
        !(self.ended && self.hello.source == Source::Python)
    }

    pub fn holds_back(&self, step: u64) -> bool {
        self.is_awaited() && self.step <= step
    }

    pub fn runs(&self, module: &ModuleInfo) -> bool {
        module.stages.is_empty() || module.stages.contains(&self.hello.stage)
    }

    pub fn has_user_hook(&self, module: u32) -> bool {
        self.hooked[module as usize].contains(&true)
    }

    /// This and the next three return whether the means start again.
    pub fn set_tree(&mut self, tree: Arc<Tree>) -> bool {
        let old = std::mem::replace(&mut self.tree, tree);
        if Arc::ptr_eq(&old, &self.tree) || old.modules == self.tree.modules {
            return false;
        }
        let renumber = |index: &mut u32| {
            self.tree.find(&old.modules[*index as usize].path).map(|new| *index = new).is_some()
        };
        self.details.retain_mut(|detail| renumber(&mut detail.module));
        if let Some(sample) = &mut self.latest {
            sample.modules.retain_mut(|row| renumber(&mut row.module));
        }
        self.restart()
    }

    pub fn set_hooks(&mut self, hooks: &[HookInfo]) -> bool {
        let ours = |hook: &&HookInfo| hook.owner != Owner::Foreign;
        let changed = !self.hooks.iter().filter(ours).eq(hooks.iter().filter(ours));
        let ids = hooks::ids(hooks);
        if let Some(sample) = &mut self.latest {
            let costs: HashMap<_, _> = self.hook_ids.iter().zip(&sample.hooks).collect();
            sample.hooks = ids.iter().map(|id| costs.get(id).and_then(|&&cost| cost)).collect();
        }
        (self.hooks, self.hook_ids) = (hooks.to_vec(), ids);
        changed && self.restart()
    }

    pub fn set_status(&mut self, status: &Status) -> bool {
        let old = std::mem::replace(&mut self.status, status.clone());
        self.step = self.step.max(status.resumed_from.unwrap_or(0));
        (old.unsharded != status.unsharded || old.plan_hash != status.plan_hash) && self.restart()
    }

    pub fn report(&mut self, report: &Report, completed: u64) -> bool {
        self.dropped = report.dropped;
        for step in &report.steps {
            if step.step > self.step.max(completed) {
                push_bounded(&mut self.ahead, step.clone(), STEPS_AHEAD);
            }
            self.step = self.step.max(step.step);
        }
        let Some(sample) = &report.sample else { return false };
        let (timed, tick) = self.take_in(sample.clone());
        let changed = self.window.ticks.back().is_some_and(|old| tick.trains_differently_from(old));
        self.window.settled &= !changed;
        self.window.push(timed, tick);
        changed
    }

    pub fn set_details(&mut self, mut details: Vec<ModuleDetail>) {
        details.retain(|detail| (detail.module as usize) < self.tree.modules.len());
        self.details = details;
    }

    /// Leaves the latest sample as a stand-in, so that a paused run keeps its figures.
    fn restart(&mut self) -> bool {
        self.hooked = vec![Default::default(); self.tree.modules.len()];
        for hook in &self.hooks {
            if let Some((module, kind)) = self.tree.find(&hook.module).zip(user_kind(hook)) {
                self.hooked[module as usize][kind] = true;
            }
        }
        self.window = Window::default();
        if let Some(sample) = self.latest.take() {
            let (timed, tick) = self.take_in(sample);
            self.window.push(timed, tick);
        }
        true
    }

    /// Makes this the latest sample, less whatever no hook or module accounts for.
    fn take_in(&mut self, mut sample: Sample) -> (Vec<u32>, Tick) {
        sample.hooks.resize(self.hooks.len(), None);
        sample.modules.sort_by_key(|row| row.module);
        sample.modules.dedup_by_key(|row| row.module);
        sample.modules.retain_mut(|row| {
            let Some(&hooked) = self.hooked.get(row.module as usize) else { return false };
            let [flops, time, memory, numerics] = hooked;
            row.calls.take_if(|_| !hooked.contains(&true));
            row.flops.take_if(|_| !flops);
            row.time_ns.take_if(|_| !time);
            row.memory.take_if(|_| !memory);
            row.numerics.take_if(|_| !numerics);
            true
        });
        let mut hook_ns = [None; KINDS.len()];
        for (hook, cost) in self.hooks.iter().zip(&sample.hooks) {
            if let Some(kind) = user_kind(hook) {
                hook_ns[kind] = stats::add(hook_ns[kind], cost.map(|cost| cost.step_cost_ns));
            }
        }
        let root = self.tree.find("");
        let rows = sample.modules.iter();
        let work = rows.clone().find(|row| Some(row.module) == root).and_then(|row| row.flops);
        let (timed, times) = rows.filter_map(|row| Some((row.module, row.time_ns?))).unzip();
        let tick = Tick {
            step: sample.step,
            start_ns: sample.start_ns,
            time_ns: sample.time_ns,
            phases: sample.phases.clone(),
            spans: sample.spans.clone(),
            work,
            hook_ns,
            times,
        };
        self.latest = Some(sample);
        (timed, tick)
    }
}

/// The place in `KINDS` of a user hook.
pub fn user_kind(hook: &HookInfo) -> Option<usize> {
    KINDS.iter().position(|kind| hook.owner == Owner::User && hook.kind == *kind)
}

//! What is known of one rank. Its figures always refer to its present tree and inventory:
//! whatever a change makes stale is dropped at that change.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem::discriminant;
use std::sync::Arc;

use super::counts::{Count, Counts};
use super::hooks::Inventory;
use super::kernels::KernelTable;
use super::limits::{MOST_COLLECTIVES, MOST_EXPERTS};
use super::memory_series::MemorySeries;
use super::series::push_bounded;
use super::timings::{Period, RECENT_NS, RECENT_STEPS, Timings};
use super::tree::Tree;
use super::window::{Tick, Window};
use crate::protocol::{
    Checksum, Compilation, Device, Fact, Hello, HookInfo, ModuleDetail, ModuleInfo, ModuleSample,
    Owner, Phase, Report, Sample, Source, Status, Step,
};

/// How far a rank's reports may run ahead of the slowest rank's before its oldest are lost.
const STEPS_AHEAD: usize = 4096;
const CHECKSUMS: usize = 64;
const FACTS_OF_A_KIND: usize = 32;

#[derive(Clone, Default)]
pub struct Rank {
    pub hello: Hello,
    /// The supervisor's clock minus the rank's, with the hello's time in transit.
    pub lag_ns: i64,
    pub device: Option<Device>,
    pub status: Status,
    pub tree: Arc<Tree>,
    pub inventory: Arc<Inventory>,
    /// For each module, a mask of the inventory's kinds that are on it.
    pub(super) hooked: Vec<u64>,
    pub step: u64,
    /// This rank's steps that some other rank has yet to report.
    pub ahead: VecDeque<Step>,
    pub latest: Option<Sample>,
    /// The previous sample's counts, kept for as long as other ranks have sent no later sample.
    pub earlier: Option<Counts>,
    pub window: Window,
    pub timings: Timings,
    pub details: Vec<ModuleDetail>,
    pub compilation: Option<Arc<Compilation>>,
    pub kernels: Option<Arc<KernelTable>>,
    /// The facts, each with the arrival time of the first fact in its chain of replacements.
    pub facts: Vec<(u64, Fact)>,
    pub memory: MemorySeries,
    /// The first checksum, and the latest ones.
    pub checksums: Vec<Checksum>,
    pub dropped: u64,
    pub ended: bool,
}

impl Rank {
    /// Whether steps wait for this rank. A Python job goes on after one rank's agent turns off.
    pub fn is_awaited(&self) -> bool {
        !(self.ended && self.hello.source == Source::Python)
    }

    pub fn holds_back(&self, step: u64) -> bool {
        self.is_awaited() && self.step <= step
    }

    pub fn runs(&self, module: &ModuleInfo) -> bool {
        module.stages.is_empty() || module.stages.contains(&self.hello.coords.pipeline)
    }

    pub fn has_counted(&self, step: u64) -> bool {
        self.latest.as_ref().is_some_and(|sample| sample.step == step)
            || self.earlier.as_ref().is_some_and(|counts| counts.step == step)
    }

    /// A module's calls and FLOPs: from the previous sample if that is `step`, else from `row`.
    pub fn counts(&self, row: &ModuleSample, step: Option<u64>) -> Count {
        let earlier = self.earlier.as_ref().filter(|counts| Some(counts.step) == step);
        earlier.map_or(Count::of(row), |counts| counts.get(row.module))
    }

    pub fn recent(&self) -> Period<'_> {
        self.timings.latest(RECENT_STEPS as u64, RECENT_NS)
    }

    /// The time per step in each phase. The last sample stands in until the warm-up is over.
    pub fn phases(&self) -> BTreeMap<Phase, u64> {
        match self.window.ticks.back() {
            Some(tick) if self.recent().steps() == 0 => tick.phases.clone(),
            _ => self.recent().phases(),
        }
    }

    /// Replaces the tree. This method and the next three return whether the rates start again.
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

    pub fn set_hooks(&mut self, inventory: Arc<Inventory>) -> bool {
        let old = std::mem::replace(&mut self.inventory, inventory);
        self.kernels.take_if(|_| !self.inventory.has("kernels"));
        if let Some(sample) = &mut self.latest {
            let costs: HashMap<_, _> = old.ids.iter().zip(&sample.hooks).collect();
            let cost = |id| costs.get(id).and_then(|&&cost| cost);
            sample.hooks = self.inventory.ids.iter().map(cost).collect();
        }
        let differ = |owners: &[Owner]| {
            let owned = |hook: &&HookInfo| owners.contains(&hook.owner);
            old.hooks.iter().filter(owned).ne(self.inventory.hooks.iter().filter(owned))
        };
        if differ(&[Owner::Zero, Owner::Pipeline]) {
            return self.restart();
        }
        differ(&[Owner::User]) && self.change_user_hooks(&old)
    }

    /// Hooks change the step's time, but not the time of the modules that they are not on.
    fn change_user_hooks(&mut self, old: &Inventory) -> bool {
        let before = std::mem::replace(&mut self.hooked, self.inventory.masks(&self.tree));
        (self.timings, self.earlier) = (Timings::default(), None);
        let Some(mut sample) = self.latest.take() else { return true };
        self.keep_hooked_figures(&mut sample);
        let timed = sample.modules.iter().filter(|row| row.time_ns.is_some());
        let changed = |module| {
            let [then, now] = [&before, &self.hooked].map(|masks| masks[module as usize]);
            old.kinds_in(then).ne(self.inventory.kinds_in(now))
        };
        self.window.change_hooks(timed.map(|row| row.module).collect(), changed);
        if let Some(tick) = self.window.ticks.back_mut() {
            tick.hook_ns = self.inventory.costs(&sample.hooks);
        }
        self.latest = Some(sample);
        true
    }

    pub fn set_status(&mut self, status: &Status) -> bool {
        let old = std::mem::replace(&mut self.status, status.clone());
        self.status.resumed_from = status.resumed_from.or(old.resumed_from);
        self.step = self.step.max(status.resumed_from.unwrap_or(0));
        if let (Some(held), Some(Sample { bytes, .. })) = (status.bytes, &mut self.latest) {
            (bytes.params, bytes.grads, bytes.optimizer) =
                (held.params, held.grads, held.optimizer);
        }
        (old.unsharded != status.unsharded || old.plan_hash != status.plan_hash) && self.restart()
    }

    pub fn report(&mut self, report: &Report, completed: u64) -> bool {
        self.dropped = report.dropped;
        for step in &report.steps {
            if step.step > self.step.max(completed) {
                push_bounded(&mut self.ahead, step.clone(), STEPS_AHEAD);
            }
            self.step = self.step.max(step.step);
            // A source that does not time the phases of every step has those of its samples.
            let sample = report.sample.as_ref().filter(|sample| sample.step == step.step);
            if !step.phases.is_empty() {
                self.timings.push(step.time_ns, &step.phases);
            } else if let Some(sample) = sample.filter(|sample| !sample.phases.is_empty()) {
                self.timings.push(sample.time_ns, &sample.phases);
            }
        }
        let Some(sample) = &report.sample else { return false };
        self.earlier = self.latest.as_ref().filter(|old| old.step < sample.step).map(Counts::of);
        if self.hello.source == Source::Python && sample.phases.is_empty() {
            self.recount(sample.clone());
            return false;
        }
        self.take_in(sample.clone())
    }

    /// A step that was counted but not timed changes only the calls and FLOPs.
    fn recount(&mut self, mut counted: Sample) {
        self.keep_hooked_figures(&mut counted);
        let Some(latest) = &mut self.latest else { return };
        latest.step = counted.step;
        for new in counted.modules {
            let place = latest.modules.partition_point(|row| row.module < new.module);
            if latest.modules.get(place).is_none_or(|row| row.module != new.module) {
                latest
                    .modules
                    .insert(place, ModuleSample { module: new.module, ..Default::default() });
            }
            let row = &mut latest.modules[place];
            (row.calls, row.flops, row.lower_bound) = (new.calls, new.flops, new.lower_bound);
            if !new.expert_tokens.is_empty() {
                row.expert_tokens = new.expert_tokens;
            }
        }
    }

    /// Stores a fact. Past the limit the earliest stay, since later faults tend to follow them.
    pub fn note(&mut self, fact: &Fact, at_ns: u64) {
        let alike = self.facts.iter().filter(|(_, old)| discriminant(old) == discriminant(fact));
        let has_room = alike.count() < FACTS_OF_A_KIND;
        match self.facts.iter_mut().find(|(_, old)| fact.replaces(old)) {
            Some((_, old)) => *old = fact.clone(),
            None => self.facts.extend(has_room.then(|| (at_ns, fact.clone()))),
        }
    }

    pub fn add_checksum(&mut self, checksum: Checksum) {
        // A process that starts over has other weights.
        self.checksums.retain(|old| old.step < checksum.step);
        if self.checksums.len() >= CHECKSUMS {
            self.checksums.remove(1);
        }
        self.checksums.push(checksum);
    }

    pub fn set_details(&mut self, mut details: Vec<ModuleDetail>) {
        details.retain(|detail| (detail.module as usize) < self.tree.modules.len());
        self.details = details;
    }

    /// Resets the means, but keeps the latest sample so that a paused run keeps its figures.
    pub fn restart(&mut self) -> bool {
        self.hooked = self.inventory.masks(&self.tree);
        (self.window, self.timings, self.earlier) = Default::default();
        if let Some(sample) = self.latest.take() {
            self.take_in(sample);
        }
        true
    }

    /// Drops the sample's figures that no present hook or module accounts for.
    fn keep_hooked_figures(&self, sample: &mut Sample) {
        sample.hooks.resize(self.inventory.hooks.len(), None);
        sample.collectives.truncate(MOST_COLLECTIVES);
        sample.modules.sort_by_key(|row| row.module);
        sample.modules.dedup_by_key(|row| row.module);
        sample.modules.retain(|row| (row.module as usize) < self.hooked.len());
        for row in &mut sample.modules {
            let mask = self.hooked[row.module as usize];
            row.calls.take_if(|_| mask == 0);
            row.expert_tokens.truncate(if mask == 0 { 0 } else { MOST_EXPERTS });
            row.keep_measured(|kind| self.inventory.kinds_in(mask).any(|it| it == kind));
        }
    }

    /// Makes this the latest sample.
    fn take_in(&mut self, mut sample: Sample) -> bool {
        self.keep_hooked_figures(&mut sample);
        let root = self.tree.find("");
        let rows = sample.modules.iter();
        let root = rows.clone().find(|row| Some(row.module) == root);
        let (timed, times) = rows
            .filter_map(|row| Some((row.module, row.time_ns?)))
            .map(|(module, time)| (module, [time.forward, time.backward, time.recompute]))
            .unzip();
        let tick = Tick {
            step: sample.step,
            start_ns: sample.start_ns,
            time_ns: sample.time_ns,
            phases: sample.phases.clone(),
            spans: sample.spans.clone(),
            work: root.and_then(|row| row.flops),
            lower_bound: root.is_some_and(|row| row.lower_bound),
            collectives: sample.collectives.clone(),
            hook_ns: self.inventory.costs(&sample.hooks),
            times,
        };
        self.latest = Some(sample);
        self.window.push(timed, tick, self.hello.world)
    }
}

//! The profile of a run, and how each event changes it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::repeat;
use std::sync::{Arc, OnceLock};

use super::health::Health;
use super::hook_layout::HookLayout;
use super::hooks::Inventory;
use super::kernels::KernelTable;
use super::limits::{bounded_compilation, shortened};
use super::liveness::{Liveness, MAX_RANKS};
use super::module_layout::ModuleLayout;
use super::series::{self, Series, push_bounded};
use super::tree::Tree;
use super::{LogLine, Metrics, Milestone, MilestoneKind, Rank, Totals, stats};
use crate::error::Failure;
use crate::protocol::{
    Event, Fact, Gpu, Hello, HostReading, HotLine, Phase, Progress, Record, RunInfo, Source, State,
    Status,
};

const LOG_LINES: usize = 500;
const READINGS: usize = 120;
const MILESTONES: usize = 500;

#[derive(Clone, Default)]
pub struct Profile {
    pub at_ns: u64,
    pub run: RunInfo,
    /// The state that the supervisor set. It applies until a rank reports a state, and again once
    /// the run is over.
    pub state: State,
    pub failure: Option<Failure>,
    pub progress: Option<Progress>,
    pub ranks: BTreeMap<u32, Rank>,
    /// The ranks that have yet to get past `step`.
    pub behind: BTreeSet<u32>,
    /// The last step that every rank has reported.
    pub step: u64,
    /// Steps up to this one ran with other hooks, trainable parameters, sharding or shapes.
    pub changed_at: u64,
    /// The last step before the present hooks, trainable parameters and sharding.
    pub setup_since: u64,
    pub series: Series,
    pub liveness: Liveness,
    pub health: Health,
    /// When the run began, unless a recording does not say.
    pub began_ns: Option<u64>,
    /// When the first step began.
    pub trained_since_ns: Option<u64>,
    /// The last lines of output, oldest first.
    pub log: VecDeque<LogLine>,
    pub gpus: VecDeque<Vec<Gpu>>,
    pub host: VecDeque<HostReading>,
    pub metrics: Metrics,
    pub milestones: VecDeque<Milestone>,
    /// The tree last sent, which the next rank to send an equal one shares.
    pub newest_tree: Arc<Tree>,
    /// The inventory last sent for each stage, shared in the same way.
    pub newest_inventories: BTreeMap<u32, Arc<Inventory>>,
    /// The tables without their figures, kept from one snapshot to the next until they change.
    pub module_layout: OnceLock<ModuleLayout>,
    pub hook_layout: OnceLock<HookLayout>,
}

impl Profile {
    pub fn apply(&mut self, record: &Record) {
        self.liveness.apply(record);
        if let Event::Positions(positions) = &record.event {
            self.health.positions.clone_from(positions);
        }
        if !record.event.is_recorded() || matches!(record.event, Event::Heartbeats(_)) {
            return;
        }
        self.began_ns = self.began_ns.or((self.at_ns == 0).then_some(record.at_ns));
        self.at_ns = record.at_ns;
        match record.event {
            Event::Hello(_) | Event::Hooks(_) => {
                (self.module_layout, self.hook_layout) = Default::default()
            }
            Event::Coords(_) | Event::Modules(_) | Event::Details(_) => {
                self.module_layout = OnceLock::new()
            }
            _ => {}
        }
        match (&record.event, record.rank) {
            (Event::Hello(hello), sender) => self.greet(sender.unwrap_or(hello.rank), hello),
            (Event::Run(info), _) => fill_in(&mut self.run, info.clone()),
            (Event::Progress(progress), _) => {
                let over = progress.total.is_some_and(|total| progress.done >= total);
                self.progress = (!over).then(|| progress.clone());
            }
            (Event::Gpus(gpus), _) => push_bounded(&mut self.gpus, gpus.clone(), READINGS),
            (Event::Host(reading), _) => push_bounded(&mut self.host, *reading, READINGS),
            (Event::Scalars(scalars), rank) => self.metrics.add(rank.unwrap_or(0), scalars),
            (Event::Log(text), rank) => {
                let text = shortened(text);
                push_bounded(&mut self.log, LogLine { at_ns: record.at_ns, rank, text }, LOG_LINES);
            }
            (Event::Fact(fact), rank) if rank.is_none_or(|it| !self.ranks.contains_key(&it)) => {
                self.health.note(rank.unwrap_or(0), record.at_ns, fact);
                if matches!(fact, Fact::Hosts(_)) {
                    self.stop_awaiting_lost_ranks();
                }
            }
            (Event::Excerpt { source, excerpt }, None) => self.health.add_excerpt(source, excerpt),
            (Event::Past(finding), None) => self.health.add_past(finding),
            (event, Some(rank)) => self.apply_to_rank(rank, event),
            (Event::Status(status), None) => self.state = status.state,
            (Event::Done, None) => (self.state, self.progress) = (State::Finished, None),
            (Event::Failed(failure), None) => {
                (self.state, self.progress) = (State::Failed, None);
                self.failure = Some(failure.clone());
            }
            _ => {}
        }
    }

    pub fn state(&self) -> State {
        match (self.state, self.status()) {
            (State::Finished | State::Failed, _) | (_, None) => self.state,
            (_, Some(status)) => status.state,
        }
    }

    /// The facts, each with the rank that sent it, earliest first.
    pub fn facts(&self) -> Vec<(u32, &Fact)> {
        let ranks = self.ranks.iter();
        let all = ranks.flat_map(|(id, it)| repeat(*id).zip(&it.facts));
        let mut all: Vec<_> = all.map(|(id, (at_ns, fact))| (id, *at_ns, fact)).collect();
        all.extend(self.health.facts.iter().map(|(rank, at_ns, fact)| (*rank, *at_ns, fact)));
        all.sort_by_key(|&(_, at_ns, _)| at_ns);
        all.into_iter().map(|(id, _, fact)| (id, fact)).collect()
    }

    /// The lines that take a rank's time, each with its time per step, longest first in each phase.
    pub fn hot_lines(&self, rank: u32) -> Vec<HotLine> {
        let facts = self.ranks.get(&rank).into_iter().flat_map(|rank| &rank.facts);
        let lines = facts.flat_map(|(_, fact)| match fact {
            Fact::HotLines { steps, lines, .. } => lines
                .iter()
                .map(|it| HotLine { time_ns: it.time_ns / steps.max(&1), ..it.clone() })
                .collect(),
            _ => Vec::new(),
        });
        lines.collect()
    }

    pub fn hello(&self, rank: u32) -> Option<&Hello> {
        self.ranks.get(&rank).map(|rank| &rank.hello)
    }

    pub fn first_rank(&self) -> Option<&Rank> {
        self.ranks.values().next()
    }

    pub(super) fn status(&self) -> Option<&Status> {
        self.first_rank().map(|rank| &rank.status)
    }

    pub(super) fn resumed_from(&self) -> Option<u64> {
        self.status()?.resumed_from
    }

    /// The last step that warms up a run, or a setup that began after the given step.
    pub(super) fn end_of_warm_up(&self, since_step: u64) -> u64 {
        let start = since_step.max(self.resumed_from().unwrap_or(0));
        start.saturating_add(stats::warm_up_steps(self.step.saturating_sub(start)))
    }

    /// A Python job may have ranks on hosts that nobody watches, so only the engine's are awaited.
    pub(super) fn all_ranks_present(&self) -> bool {
        self.first_rank().is_some_and(|Rank { hello, .. }| {
            hello.source == Source::Python || self.ranks.len() >= hello.world as usize
        })
    }

    fn greet(&mut self, id: u32, hello: &Hello) {
        let lag_ns = (self.at_ns as i64).wrapping_sub(hello.clock_ns as i64);
        if let Some(rank) = self.ranks.get_mut(&id) {
            (rank.hello, rank.lag_ns, rank.ended) = (hello.clone(), lag_ns, false);
        } else if self.ranks.len() < MAX_RANKS {
            self.ranks.insert(id, Rank { hello: hello.clone(), lag_ns, ..Rank::default() });
            self.behind.insert(id);
        }
    }

    /// The steps of the other ranks go on without those of a host that is out of contact.
    fn stop_awaiting_lost_ranks(&mut self) {
        for id in self.health.lost_hosts().flat_map(|host| &host.ranks) {
            self.ranks.entry(*id).and_modify(|rank| rank.ended = true);
        }
        self.find_ranks_behind();
    }

    /// How many ranks take part in a step now, whether or not they are watched.
    fn ranks_training(&self) -> usize {
        let lost: usize = self.health.lost_hosts().map(|host| host.ranks.len()).sum();
        let finished = self.ranks.values().filter(|rank| rank.ended).count().saturating_sub(lost);
        self.first_rank().map_or(0, |rank| rank.hello.world as usize).saturating_sub(finished)
    }

    fn add_milestone(&mut self, step: u64, kind: MilestoneKind) {
        let milestone = Milestone { step, kind };
        if step > 0 && self.milestones.back() != Some(&milestone) {
            push_bounded(&mut self.milestones, milestone, MILESTONES);
        }
    }

    fn apply_to_rank(&mut self, id: u32, event: &Event) {
        let is_first = self.ranks.keys().next() == Some(&id);
        let Some(rank) = self.ranks.get_mut(&id) else { return };
        let before = rank.step;
        let mut restarted = false;
        match event {
            Event::Device(device) => rank.device = Some(device.clone()),
            Event::Coords(coords) => rank.hello.coords = *coords,
            Event::Modules(modules) => {
                restarted = rank.set_tree(Tree::shared(&mut self.newest_tree, modules));
            }
            Event::Hooks(hooks) => {
                let newest = self.newest_inventories.entry(rank.hello.coords.pipeline).or_default();
                restarted = rank.set_hooks(Inventory::shared(newest, hooks));
            }
            Event::Status(status) => restarted = rank.set_status(status),
            Event::Details(details) => rank.set_details(details.clone()),
            Event::Compilation(sent) => rank.compilation = Some(bounded_compilation(sent).into()),
            Event::Kernels(sent) => {
                rank.kernels = Some(KernelTable::of_rank(id, &rank.tree, sent).into());
            }
            Event::Report(report) => {
                restarted = rank.report(report, self.step);
                if !report.steps.is_empty() {
                    self.progress = None;
                    let steps_ns =
                        report.steps.iter().map(|it| it.time_ns).fold(0, u64::saturating_add);
                    self.trained_since_ns.get_or_insert(self.at_ns.saturating_sub(steps_ns));
                }
            }
            Event::Memory(reading) => rank.memory.push(*reading),
            Event::Checksum(checksum) => rank.add_checksum(*checksum),
            Event::Fact(fact) => rank.note(fact, self.at_ns),
            Event::Done | Event::Failed(_) => rank.ended = true,
            _ => {}
        }
        if restarted {
            self.changed_at = self.changed_at.max(before);
            // A report starts no new setup, since shapes may change with every step.
            if !matches!(event, Event::Report(_)) {
                (self.setup_since, self.series.evicted) = (self.changed_at, Totals::default());
            }
        }
        if !rank.holds_back(self.step) {
            self.behind.remove(&id);
        }
        match event {
            Event::Hooks(_) if is_first && restarted => {
                self.add_milestone(before, MilestoneKind::HookChange)
            }
            Event::Fact(Fact::Checkpoint { step, error: None }) => {
                self.add_milestone(*step, MilestoneKind::Save)
            }
            _ => {}
        }
        if self.behind.is_empty() && self.all_ranks_present() {
            self.complete_steps();
        }
    }

    /// Visits every rank, but only once all of them have reported something new.
    fn complete_steps(&mut self) {
        let awaited = self.ranks.values().filter(|rank| rank.is_awaited());
        let Some(reached) = awaited.map(|rank| rank.step).min() else { return };
        self.step = self.step.max(reached);
        let mut completed = BTreeMap::<_, Vec<_>>::new();
        for rank in self.ranks.values_mut() {
            while let Some(step) = rank.ahead.pop_front_if(|step| step.step <= reached) {
                completed.entry(step.step).or_default().push((rank.hello.coords, step));
            }
        }
        let partial = self.first_rank().is_some_and(|rank| rank.hello.source == Source::Python);
        let end_of_warm_up = self.end_of_warm_up(self.setup_since);
        let ranks_training = self.ranks_training();
        for reports in completed.values() {
            let mut step = series::merge(reports, partial);
            if partial && reports.len() < ranks_training {
                (step.samples, step.tokens, step.padding) = (None, None, None);
            }
            // A Python job's save is timed as a part of the step that follows it.
            if partial && step.phases.get(&Phase::Checkpoint) > Some(&0) {
                self.add_milestone(step.step.saturating_sub(1), MilestoneKind::Save);
            }
            self.series.push(step, end_of_warm_up);
        }
        self.find_ranks_behind();
    }

    pub fn find_ranks_behind(&mut self) {
        let behind = self.ranks.iter().filter(|(_, rank)| rank.holds_back(self.step));
        self.behind = behind.map(|(&id, _)| id).collect();
    }
}

fn fill_in(run: &mut RunInfo, new: RunInfo) {
    let old = std::mem::take(run);
    *run = RunInfo {
        name: new.name.or(old.name),
        dir: new.dir.or(old.dir),
        command: new.command.or(old.command),
        commit: new.commit.or(old.commit),
        joined: new.joined.or(old.joined),
        model: new.model.or(old.model),
        precision: new.precision.or(old.precision),
        total_steps: new.total_steps.or(old.total_steps),
        stages: new.stages.or(old.stages),
        replicas: new.replicas.or(old.replicas),
        tensor: new.tensor.or(old.tensor),
        context: new.context.or(old.context),
        expert: new.expert.or(old.expert),
        micro_batches: new.micro_batches.or(old.micro_batches),
        sharding: new.sharding.or(old.sharding),
        config: new.config.or(old.config),
        origins: new.origins.or(old.origins),
    };
}

//! Builds a snapshot from the reducer's state.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::hook_layout::HookLayout;
use super::module_layout::ModuleLayout;
use super::rank::Rank;
use super::window::Tick;
use super::{
    Hardware, HookRow, KernelTable, Lane, ModuleRow, Profile, RankRow, SCHEMA, Snapshot, TimeSpent,
    collectives, modules,
};
use crate::protocol::{Fact, Finding, MemoryReading};

impl Profile {
    pub fn snapshot_with(&self, findings: Vec<Finding>) -> Snapshot {
        let hello = self.first_rank().map(|rank| &rank.hello);
        let mut run = self.run.clone();
        let mut versions = hello.map(|hello| hello.versions.clone()).unwrap_or_default();
        versions.entry("dstop".into()).or_insert_with(|| env!("CARGO_PKG_VERSION").into());
        let (hardware, modules) = (self.hardware(), self.module_rows());
        let (rates, phases) = self.rates(&modules, hardware.peak_flops);
        Snapshot {
            schema: SCHEMA.into(),
            at_ns: self.at_ns,
            source: hello.map(|hello| hello.source),
            config: run.config.take(),
            origins: run.origins.take().unwrap_or_default(),
            run,
            versions,
            kinds: hello.map(|hello| hello.kinds.clone()).unwrap_or_default(),
            verbs: hello.map(|hello| hello.verbs.clone()).unwrap_or_default(),
            state: self.state(),
            stopped: self.health.facts.iter().any(|(.., fact)| *fact == Fact::Stopped),
            unsharded: self.status().is_some_and(|status| status.unsharded),
            progress: self.progress.clone(),
            failure: self.failure.clone(),
            step: self.step,
            resumed_from: self.resumed_from(),
            steps: self.series.steps.iter().cloned().collect(),
            history: self.series.history.clone(),
            metrics: self.metrics.series.clone(),
            milestones: self.milestones.iter().copied().collect(),
            rates,
            phases,
            overall: self.overall(),
            hooks: self.hook_rows(),
            ranks: self.rank_rows(),
            collectives: collectives::rows(&self.ranks),
            compilation: self.ranks.values().find_map(|rank| rank.compilation.clone()),
            kernels: self.kernel_table(),
            findings,
            stacks: self.health.stacks(),
            hot_lines: self.ranks.keys().next().map_or(Vec::new(), |&rank| self.hot_lines(rank)),
            memory: self.memory_of_fullest_rank(),
            time_spent: self.time_spent(),
            log: self.log.iter().cloned().collect(),
            dropped: self.ranks.values().map(|rank| rank.dropped).fold(0, u64::saturating_add),
            hardware,
            modules,
        }
    }

    /// What to add to each rank's times to get the supervisor's. The first rank's host is the
    /// supervisor's own; on another, the hello that came quickest gives the best estimate.
    pub fn clock_offsets(&self) -> BTreeMap<u32, i64> {
        let mut by_host: HashMap<&str, i64> = HashMap::new();
        for rank in self.ranks.values() {
            let lag = by_host.entry(&rank.hello.host).or_insert(rank.lag_ns);
            *lag = rank.lag_ns.min(*lag);
        }
        by_host.extend(self.first_rank().map(|rank| (rank.hello.host.as_str(), 0)));
        self.ranks.iter().map(|(&id, rank)| (id, by_host[rank.hello.host.as_str()])).collect()
    }

    pub fn hook_rows(&self) -> Vec<HookRow> {
        self.hook_layout.get_or_init(|| HookLayout::new(&self.ranks)).rows(&self.ranks)
    }

    fn module_rows(&self) -> Vec<ModuleRow> {
        let complete = self.all_ranks_present();
        let layout = self.module_layout.get_or_init(|| ModuleLayout::new(&self.ranks, complete));
        modules::rows(layout, &self.ranks, complete)
    }

    fn kernel_table(&self) -> Option<Arc<KernelTable>> {
        let hooked = self.ranks.values().filter(|rank| rank.inventory.has("kernels"));
        let tables = hooked.filter_map(|it| Some((it.hello.coords.pipeline, it.kernels.as_ref()?)));
        KernelTable::of_stages(tables)
    }

    fn memory_of_fullest_rank(&self) -> Vec<MemoryReading> {
        let level = |it: &MemoryReading| (it.allocator.map(|it| it.allocated), it.resident);
        let fullest = self.ranks.values().max_by_key(|rank| rank.memory.recent.back().map(level));
        fullest.map_or(Vec::new(), |rank| rank.memory.all().copied().collect())
    }

    fn time_spent(&self) -> Option<TimeSpent> {
        let trained_since_ns = self.trained_since_ns?;
        // A joined job was training all along, so the wait for its agent is no start-up.
        let began_ns =
            if self.run.joined == Some(true) { trained_since_ns } else { self.began_ns? };
        let garbage_ns = self.first_rank()?.facts.iter().find_map(|(_, fact)| match fact {
            Fact::HotLines { garbage_ns, .. } => Some(*garbage_ns),
            _ => None,
        });
        Some(TimeSpent {
            total_ns: self.at_ns.saturating_sub(began_ns),
            start_up_ns: trained_since_ns.saturating_sub(began_ns),
            phases: self.series.spent.clone(),
            garbage_ns,
        })
    }

    fn hardware(&self) -> Hardware {
        let mut gpus_seen = BTreeSet::new();
        let mut names = BTreeSet::new();
        let mut peak_flops = (!self.ranks.is_empty()).then_some(0u64);
        for rank in self.ranks.values() {
            let device = rank.device.as_ref();
            names.extend(device.map(|device| &device.name));
            if device.is_none_or(|d| {
                d.id == "cpu"
                    || gpus_seen.insert((&rank.hello.host, d.uuid.as_ref().unwrap_or(&d.id)))
            }) {
                let peak = device.and_then(|device| device.peak_flops);
                peak_flops = peak_flops.zip(peak).map(|(sum, peak)| sum.saturating_add(peak));
            }
        }
        Hardware {
            devices: names.into_iter().cloned().collect(),
            peak_flops,
            gpus: self.gpus.iter().cloned().collect(),
            host: self.host.iter().copied().collect(),
        }
    }

    fn rank_rows(&self) -> Vec<RankRow> {
        let candidates = self.first_rank().into_iter().flat_map(|rank| rank.window.timelines());
        let common = candidates
            .map(|tick| tick.step)
            .find(|&step| self.ranks.values().all(|rank| timeline(rank, step).is_some()));
        let row = |((&id, rank), offset): ((&u32, &Rank), i64)| {
            let shown = common.and_then(|step| timeline(rank, step)).or(rank.window.ticks.back());
            RankRow {
                rank: id,
                pid: rank.hello.pid,
                host: rank.hello.host.clone(),
                coords: rank.hello.coords,
                device: rank.device.clone(),
                plan_hash: rank.status.plan_hash.clone(),
                bytes: rank.latest.as_ref().map(|sample| sample.bytes).unwrap_or_default(),
                memory: rank.memory.recent.back().copied(),
                peak_resident: rank.memory.peak_resident,
                peak_at: rank.latest.as_ref().and_then(|sample| sample.peak_at.clone()),
                phases: rank.phases(),
                timeline: shown.filter(|tick| !tick.spans.is_empty()).map(|tick| Lane {
                    step: tick.step,
                    start_ns: tick.start_ns.saturating_add_signed(offset),
                    time_ns: tick.time_ns,
                    spans: tick.spans.clone(),
                }),
            }
        };
        self.ranks.iter().zip(self.clock_offsets().into_values()).map(row).collect()
    }
}

fn timeline(rank: &Rank, step: u64) -> Option<&Tick> {
    rank.window.timelines().find(|tick| tick.step == step)
}

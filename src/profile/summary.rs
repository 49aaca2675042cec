//! Draws a snapshot from the reducer's state.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::rank::Rank;
use super::window::{Tick, add_aligned};
use super::{
    Hardware, Lane, Mean, ModuleRow, Profile, RankRow, Rates, SCHEMA, Snapshot, modules, stats,
};
use crate::protocol::{Phase, Step};

const RECENT_STEPS: usize = 100;

impl Profile {
    pub fn snapshot(&self) -> Snapshot {
        let hello = self.first_rank().map(|rank| &rank.hello);
        let mut run = self.run.clone();
        let mut versions = hello.map(|hello| hello.versions.clone()).unwrap_or_default();
        versions.entry("dstop".into()).or_insert_with(|| env!("CARGO_PKG_VERSION").into());
        let (hardware, modules) = (self.hardware(), self.module_rows());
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
            unsharded: self.status().is_some_and(|status| status.unsharded),
            progress: self.progress.clone(),
            failure: self.failure.clone(),
            step: self.step,
            resumed_from: self.resumed_from(),
            steps: self.steps().iter().cloned().collect(),
            history: self.series.history.clone(),
            rates: self.rates(&modules, hardware.peak_flops),
            phases: self.phases(),
            hooks: self.hook_rows(),
            ranks: self.rank_rows(),
            findings: self.findings(),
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

    fn module_rows(&self) -> Vec<ModuleRow> {
        modules::rows(&self.ranks, self.all_ranks_present())
    }

    fn resumed_from(&self) -> Option<u64> {
        self.status().and_then(|status| status.resumed_from)
    }

    /// Those since the warm-up step and the last change; failing that, the very last. They go no
    /// further back than the samples do, so that the phases add up to the step time.
    fn recent_steps(&self) -> Vec<&Step> {
        let oldest = self.first_rank().and_then(|rank| rank.window.oldest_of_full());
        let after = self.changed_at.max(self.resumed_from().unwrap_or(0).saturating_add(1));
        let after = after.max(oldest.map_or(0, |tick| tick.step.saturating_sub(1)));
        let mut newest_first = self.steps().iter().rev().take(RECENT_STEPS);
        newest_first.next().into_iter().chain(newest_first.filter(|s| s.step > after)).collect()
    }

    fn rates(&self, modules: &[ModuleRow], peak_flops: Option<u64>) -> Rates {
        let steps = self.recent_steps();
        let times: Vec<f64> = steps.iter().map(|step| step.time_ns as f64).collect();
        let per_second = |count: fn(&Step) -> Option<u64>| {
            let total: Option<f64> = steps.iter().map(|step| Some(count(step)? as f64)).sum();
            stats::ratio(total? * 1e9, times.iter().sum())
        };
        let step_ns = stats::mean(times.iter().copied());
        let counted = modules.iter().any(|row| row.info.path.is_empty() && row.flops.is_some());
        let flops_per_s = step_ns
            .filter(|_| counted)
            .and_then(|step| stats::ratio(self.mean_work() * 1e9, step.mean as f64));
        let staged = self.run.stages.is_some_and(|stages| stages > 1);
        Rates {
            step_ns,
            tokens_per_s: per_second(|step| step.tokens),
            samples_per_s: per_second(|step| step.samples),
            flops_per_s,
            utilisation: flops_per_s.zip(peak_flops).and_then(|(f, p)| stats::ratio(f, p as f64)),
            hook_share: self.share(|tick| tick.hook_ns.iter().flatten().map(|&ns| ns as f64).sum()),
            bubble: self.share(|tick| tick.spent_in(&[Phase::Idle])).filter(|_| staged),
            ideal_bubble: self.ideal_bubble(),
        }
    }

    pub(super) fn ideal_bubble(&self) -> Option<f64> {
        let waits = f64::from(self.run.stages.filter(|&stages| stages > 1)? - 1);
        Some(waits / (f64::from(self.run.micro_batches?) + waits))
    }

    /// Forward and backward FLOPs per step: a mean, like the step time, since shapes may vary.
    fn mean_work(&self) -> f64 {
        let of_rank = |rank: &Rank| {
            let counted = rank.window.ticks.iter().filter_map(|tick| tick.work);
            let total = counted.clone().map(|work| work.forward as f64 + work.backward as f64);
            stats::ratio(total.sum(), counted.count() as f64)
        };
        self.ranks.values().filter_map(of_rank).sum()
    }

    /// The share of all ranks' recent time that this part takes.
    fn share(&self, part: impl Fn(&Tick) -> f64) -> Option<f64> {
        let total = |figure: &dyn Fn(&Tick) -> f64| -> f64 {
            self.ranks.values().filter_map(|rank| rank.window.mean(figure)).sum()
        };
        // An empty sum of floats is -0, which would print with its sign.
        stats::ratio(total(&part), total(&|tick| tick.time_ns as f64)).map(f64::abs)
    }

    fn phases(&self) -> BTreeMap<Phase, Mean> {
        let windows = self.ranks.values().map(|rank| &rank.window.ticks).filter(|t| !t.is_empty());
        let ranks = windows.clone().count() as f64;
        let of_phase = |phase: Phase| {
            windows.clone().flatten().find(|tick| tick.phases.contains_key(&phase))?;
            let mut sums = Vec::new();
            for ticks in windows.clone() {
                let spent = |tick: &Tick| tick.phases.get(&phase).copied().unwrap_or(0);
                add_aligned(&mut sums, ticks.iter().map(spent));
            }
            let means: Vec<f64> = sums.iter().map(|&sum| sum as f64 / ranks).collect();
            Some((phase, stats::mean(means)?))
        };
        Phase::ALL.into_iter().filter_map(of_phase).collect()
    }

    fn hardware(&self) -> Hardware {
        let mut gpus_seen = BTreeSet::new();
        let mut names = BTreeSet::new();
        let mut peak_flops = (!self.ranks.is_empty()).then_some(0u64);
        for rank in self.ranks.values() {
            let device = rank.device.as_ref();
            names.extend(device.map(|device| &device.name));
            if device.is_none_or(|d| d.id == "cpu" || gpus_seen.insert((&rank.hello.host, &d.id))) {
                let peak = device.and_then(|device| device.peak_flops);
                peak_flops = peak_flops.zip(peak).map(|(sum, peak)| sum.saturating_add(peak));
            }
        }
        Hardware {
            devices: names.into_iter().cloned().collect(),
            peak_flops,
            gpus: self.gpus.iter().cloned().collect(),
        }
    }

    fn rank_rows(&self) -> Vec<RankRow> {
        let candidates = self.first_rank().into_iter().flat_map(|rank| rank.window.timelines());
        let common = candidates
            .map(|tick| tick.step)
            .find(|&step| self.ranks.values().all(|rank| timeline(rank, step).is_some()));
        let row = |((&id, rank), offset): ((&u32, &Rank), i64)| {
            let shown = common.and_then(|step| timeline(rank, step)).or(rank.window.ticks.back());
            let phases = Phase::ALL
                .into_iter()
                .filter(|phase| rank.window.ticks.iter().any(|t| t.phases.contains_key(phase)))
                .filter_map(|p| Some((p, rank.window.mean(|tick| tick.spent_in(&[p]))? as u64)));
            RankRow {
                rank: id,
                pid: rank.hello.pid,
                host: rank.hello.host.clone(),
                stage: rank.hello.stage,
                replica: rank.hello.replica,
                device: rank.device.clone(),
                plan_hash: rank.status.plan_hash.clone(),
                bytes: rank.latest.as_ref().map(|sample| sample.bytes).unwrap_or_default(),
                peak_at: rank.latest.as_ref().and_then(|sample| sample.peak_at.clone()),
                phases: phases.collect(),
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

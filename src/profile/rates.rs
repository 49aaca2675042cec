//! Step time, phases and throughput: means over every step of a period, not only the sampled ones.

use std::collections::BTreeMap;

use super::rank::Rank;
use super::stats;
use super::timings::{RECENT_NS, RECENT_STEPS};
use super::window::{Tick, add_aligned};
use super::{Mean, ModuleRow, Overall, Profile, Rates, Totals};
use crate::protocol::{Phase, Step};

impl Profile {
    /// The rates of the recent steps, and their phases.
    pub(super) fn rates(
        &self,
        modules: &[ModuleRow],
        peak_flops: Option<u64>,
    ) -> (Rates, BTreeMap<Phase, Mean>) {
        let steps = self.recent_steps();
        let means = Totals::default().with(steps.iter().copied()).means();
        let step_ns = means.as_ref().map(|means| means.step_ns);
        let phases = means.map(|means| means.phases).filter(|phases| !phases.is_empty());
        let phases = phases.unwrap_or_else(|| self.sampled_phases());

        let per_second = |count: fn(&Step) -> Option<u64>| {
            let total: Option<f64> = steps.iter().map(|step| Some(count(step)? as f64)).sum();
            stats::ratio(total? * 1e9, steps.iter().map(|step| step.time_ns as f64).sum())
        };
        let root = modules.iter().find(|row| row.info.path.is_empty() && row.flops.is_some());
        let mut ticks = self.ranks.values().flat_map(|rank| rank.window.current());
        let lower_bound = root.is_some_and(|row| row.lower_bound) || ticks.any(|it| it.lower_bound);
        let training_ns = stats::mean(steps.iter().map(|step| step.training_ns() as f64));
        let flops_per_s = training_ns
            .filter(|_| root.is_some())
            .and_then(|step| stats::ratio(self.mean_work() * 1e9, step.mean as f64));
        let all_phases: f64 = phases.values().map(|phase| phase.mean as f64).sum();
        let idle = phases.get(&Phase::Idle).map_or(0.0, |idle| idle.mean as f64);
        let staged = self.run.stages.is_some_and(|stages| stages > 1);
        let masked = steps.iter().filter_map(|step| step.padding.zip(step.tokens));
        let (padding, tokens) =
            masked.fold((0.0, 0.0), |sum, step| (sum.0 + step.0 as f64, sum.1 + step.1 as f64));
        let rates = Rates {
            step_ns,
            tokens_per_s: per_second(|step| step.tokens),
            padding_share: stats::ratio(padding, tokens),
            samples_per_s: per_second(|step| step.samples),
            flops_per_s,
            utilisation: flops_per_s.zip(peak_flops).and_then(|(f, p)| stats::ratio(f, p as f64)),
            lower_bound: lower_bound && flops_per_s.is_some(),
            hook_share: self.mean_hook_ns().and_then(|hooks| stats::ratio(hooks, all_phases)),
            bubble: stats::ratio(idle, all_phases).filter(|_| staged),
            ideal_bubble: self.ideal_bubble(),
        };
        (rates, phases)
    }

    pub(super) fn overall(&self) -> Option<Overall> {
        let steps = self.steps_after(self.end_of_warm_up(self.setup_since));
        let mut totals = self.series.evicted.clone();
        steps.for_each(|step| totals.add(&step.without_overhead()));
        totals.means_without_outlier()
    }

    pub fn ideal_bubble(&self) -> Option<f64> {
        let waits = f64::from(self.run.stages.filter(|&stages| stages > 1)? - 1);
        Some(waits / (f64::from(self.run.micro_batches?) + waits))
    }

    /// The steps after `after`, newest first. The newest step is always included.
    fn steps_after(&self, after: u64) -> impl Iterator<Item = &Step> {
        let mut steps = self.series.steps.iter().rev();
        steps.next().into_iter().chain(steps.take_while(move |step| step.step > after))
    }

    fn recent_steps(&self) -> Vec<&Step> {
        let mut after = self.changed_at.max(self.end_of_warm_up(0));
        if self.series.steps.iter().all(|step| step.phases.is_empty()) {
            // Phases then come from samples, so go no further back than the oldest sample.
            let oldest = self.first_rank().and_then(|rank| rank.window.oldest_of_full());
            after = after.max(oldest.map_or(0, |tick| tick.step.saturating_sub(1)));
        }
        let mut time_ns = 0_u64;
        let needed = self.steps_after(after).enumerate().take_while(|&(count, step)| {
            let wanted = count < RECENT_STEPS || time_ns < RECENT_NS;
            time_ns = time_ns.saturating_add(step.time_ns);
            wanted
        });
        needed.map(|(_, step)| step).collect()
    }

    /// Forward and backward FLOPs per step: a mean, like the step time, since shapes may vary.
    fn mean_work(&self) -> f64 {
        let of_rank = |rank: &Rank| {
            let counted = rank.window.current().filter_map(|tick| tick.work);
            let total = counted.clone().map(|work| work.forward as f64 + work.backward as f64);
            stats::ratio(total.sum(), counted.count() as f64)
        };
        self.ranks.values().filter_map(of_rank).sum()
    }

    /// The cost of user hooks per step, as a mean over ranks.
    fn mean_hook_ns(&self) -> Option<f64> {
        let cost = |tick: &Tick| tick.hook_ns.iter().map(|&(_, ns)| ns as f64).sum();
        let costs = self.ranks.values().filter_map(|rank| rank.window.mean_over_steps(cost));
        // An empty sum of floats is -0, which would print with its sign.
        stats::ratio(costs.clone().sum(), costs.count() as f64).map(f64::abs)
    }

    /// The mean of each phase in the samples, for a source that times no other steps' phases.
    fn sampled_phases(&self) -> BTreeMap<Phase, Mean> {
        let windows = self.ranks.values().map(|rank| rank.window.current()).filter(|t| t.len() > 0);
        let ranks = windows.clone().count() as f64;
        let of_phase = |phase: Phase| {
            windows.clone().flatten().find(|tick| tick.phases.contains_key(&phase))?;
            let mut sums = Vec::new();
            for ticks in windows.clone() {
                let spent = |tick: &Tick| tick.phases.get(&phase).copied().unwrap_or(0);
                add_aligned(&mut sums, ticks.map(spent).collect());
            }
            Some((phase, stats::mean(sums.iter().map(|&sum| sum as f64 / ranks))?))
        };
        Phase::ALL.into_iter().filter_map(of_phase).collect()
    }
}

//! What changed between two snapshots, and which of it is more than noise.

mod losses;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::marks::Marks;
use crate::profile::{Mean, ModuleRow, Overall, Snapshot, Totals, stats};
use crate::protocol::{Phase, Step};

pub use report::report;
pub use settings::flatten;

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// The change in the mean step time. A mean counts slow steps, however few they are.
    pub step: Option<Change>,
    /// For each side, a single slow step that is not in its mean.
    pub outliers: [Option<Step>; 2],
    /// The change in each phase, largest first.
    pub phases: Vec<(Phase, Change)>,
    /// The modules that both snapshots have, with the largest changes beyond noise first.
    pub modules: Vec<(String, ModuleChange)>,
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

/// The changes in one module. Each is `None` unless both sides have measured it.
#[derive(Clone, Copy, Debug)]
pub struct ModuleChange {
    pub time: Option<Change>,
    pub flops: Option<Change>,
    pub activations: Option<Change>,
    /// The marks of each side. Of lower bounds, only the counted work can be compared.
    pub marks: [Marks; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub before: u64,
    pub after: u64,
    pub within_noise: bool,
}

impl Change {
    /// The relative change: 0.05 is 5% more. `None` for a rise from zero.
    pub fn ratio(&self) -> Option<f64> {
        let difference = self.after as f64 - self.before as f64;
        if difference == 0.0 { Some(0.0) } else { stats::ratio(difference, self.before as f64) }
    }

    pub fn exact(before: Option<u64>, after: Option<u64>) -> Option<Self> {
        Some(Self { before: before?, after: after?, within_noise: false })
    }

    /// Compares two means. Steps are not independent, so the noise never shrinks below their
    /// spread. The steadier side's spread is used, since the other's slow steps may be the very
    /// change. With few steps, three standard errors are the wider bound.
    pub fn measured(before: Mean, after: Mean) -> Self {
        let spread = before.spread.min(after.spread) as f64;
        let error = [before, after].map(|side| spread.powi(2) / f64::from(side.count.max(1)));
        let noise = spread.max(3.0 * (error[0] + error[1]).sqrt());
        let within_noise = before.mean.abs_diff(after.mean) as f64 <= noise;
        Self { before: before.mean, after: after.mean, within_noise }
    }

    /// The absolute size of the change, or 0 if it is within the noise.
    pub fn size(&self) -> u64 {
        if self.within_noise { 0 } else { self.before.abs_diff(self.after) }
    }
}

impl ModuleChange {
    /// The marks that either side has.
    pub fn either(&self) -> Marks {
        self.marks[0].or(self.marks[1])
    }

    fn sizes(&self) -> [u64; 3] {
        [self.time, self.flops, self.activations]
            .map(|change| change.map_or(0, |change| change.size()))
    }
}

impl Comparison {
    pub fn new(before: &Snapshot, after: &Snapshot) -> Self {
        let [a, b] = [before, after].map(overall);
        let of_phase = |phase: Phase| {
            // Phases add up to the step, so one that is missing among others took no time.
            let time = |run: &Option<Overall>| {
                let phases = &run.as_ref()?.phases;
                (!phases.is_empty()).then(|| phases.get(&phase).copied().unwrap_or_default())
            };
            let change = Change::measured(time(&a)?, time(&b)?);
            (change.before > 0 || change.after > 0).then_some((phase, change))
        };
        let mut phases: Vec<_> = Phase::ALL.into_iter().filter_map(of_phase).collect();
        phases.sort_by_key(|(_, c)| Reverse((c.size(), c.before.abs_diff(c.after))));

        let old: HashMap<_, _> = before.modules.iter().map(|row| (&row.info.path, row)).collect();
        let pairs = after.modules.iter().filter_map(|new| Some((old.get(&new.info.path)?, new)));
        let mut modules: Vec<_> =
            pairs.map(|(old, new)| (new.info.path.clone(), module_change(old, new))).collect();
        modules.sort_by_key(|(_, module)| Reverse(module.sizes()));
        Self {
            step: a.as_ref().zip(b.as_ref()).map(|(a, b)| Change::measured(a.step_ns, b.step_ns)),
            outliers: [a, b].map(|side| side?.outlier),
            phases,
            removed: only_in(before, after),
            added: only_in(after, before),
            modules,
        }
    }
}

/// The run's overall means. If the snapshot lacks them, they are taken over its recent steps.
fn overall(snapshot: &Snapshot) -> Option<Overall> {
    let mut overall = snapshot.overall.clone().or_else(|| {
        let recent = snapshot.rates.step_ns.map_or(usize::MAX, |step| step.count as usize);
        Totals::default().with(snapshot.steps.iter().rev().take(recent)).means_without_outlier()
    })?;
    if overall.phases.is_empty() {
        overall.phases.clone_from(&snapshot.phases);
    }
    Some(overall)
}

/// The mean and spread of the module's recent times.
pub fn noise(module: &ModuleRow) -> Mean {
    stats::mean(module.recent_time_ns.iter().map(|&time| time as f64)).unwrap_or_default()
}

fn module_change(before: &ModuleRow, after: &ModuleRow) -> ModuleChange {
    let time = |row: &ModuleRow| Some(Mean { mean: row.time_ns?.total(), ..noise(row) });
    let flops = |row: &ModuleRow| Some(row.flops?.total());
    let memory = |row: &ModuleRow| Some(row.memory?.activations);
    ModuleChange {
        time: time(before).zip(time(after)).map(|(a, b)| Change::measured(a, b)),
        flops: Change::exact(flops(before), flops(after)),
        activations: Change::exact(memory(before), memory(after)),
        marks: [before, after].map(Marks::of),
    }
}

fn only_in(one: &Snapshot, other: &Snapshot) -> Vec<String> {
    let known: HashSet<_> = other.modules.iter().map(|row| &row.info.path).collect();
    let paths = one.modules.iter().map(|row| &row.info.path);
    paths.filter(|path| !known.contains(path)).cloned().collect()
}

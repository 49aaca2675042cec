//! The table of kernels: one profiled step of one rank for each pipeline stage.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::limits::{MOST_GAPS, MOST_KERNELS, shortened};
use super::tree::Tree;
use crate::protocol::{Gap, Kernel, Kernels, Phase};

/// The kernels of one profiled step, on one rank of each pipeline stage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KernelTable {
    pub step: u64,
    pub ranks: Vec<u32>,
    /// Whether the rows are a GPU's kernels. On a CPU they are operators.
    pub on_gpu: bool,
    /// The time of the step, summed over `ranks`.
    pub time_ns: u64,
    /// The part of `time_ns` in which a GPU ran nothing.
    pub idle_ns: Option<u64>,
    /// The kernels, longest first.
    pub kernels: Vec<KernelRow>,
    /// The longest times in which a GPU ran nothing, longest first.
    pub gaps: Vec<GapRow>,
    /// Why a rank measured nothing.
    pub unavailable: Option<String>,
}

/// All calls of a kernel in one module and phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KernelRow {
    pub rank: u32,
    /// The path of the nearest module with a `kernels` hook, or `null` outside the model.
    pub module: Option<String>,
    pub name: String,
    pub phase: Phase,
    pub calls: u64,
    pub time_ns: u64,
    pub flops: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GapRow {
    pub rank: u32,
    /// The time from the start of the step to the start of the gap.
    pub start_ns: u64,
    pub time_ns: u64,
    pub phase: Phase,
    pub module: Option<String>,
    /// The kernel that ended the gap.
    pub before: String,
}

impl KernelTable {
    /// Names the modules at once, so that a later change of the tree cannot mix them up.
    pub(super) fn of_rank(rank: u32, tree: &Tree, sent: &Kernels) -> Self {
        let path = |module: Option<u32>| Some(tree.modules.get(module? as usize)?.path.clone());
        let kernel = |&Kernel { module, ref name, phase, calls, time_ns, flops }| {
            let (module, name) = (path(module), shortened(name));
            KernelRow { rank, module, name, phase, calls, time_ns, flops }
        };
        let gap = |&Gap { start_ns, time_ns, phase, module, ref before }| {
            let (module, before) = (path(module), shortened(before));
            GapRow { rank, start_ns, time_ns, phase, module, before }
        };
        let table = Self {
            step: sent.step,
            ranks: vec![rank],
            on_gpu: sent.on_gpu,
            time_ns: sent.time_ns,
            idle_ns: sent.idle_ns,
            kernels: sent.kernels.iter().map(kernel).collect(),
            gaps: sent.gaps.iter().map(gap).collect(),
            unavailable: sent.unavailable.as_deref().map(shortened),
        };
        table.longest_first()
    }

    /// Joins the tables of ranks, which come lowest first and each with its stage.
    pub(super) fn of_stages<'a>(
        tables: impl Iterator<Item = (u32, &'a Arc<Self>)>,
    ) -> Option<Arc<Self>> {
        let mut stages = BTreeMap::new();
        for (stage, table) in tables {
            let chosen = stages.entry(stage).or_insert(table);
            if chosen.unavailable.is_some() && table.unavailable.is_none() {
                *chosen = table;
            }
        }
        let unavailable = stages.values().find_map(|table| table.unavailable.clone());
        let mut measured = stages.values().filter(|table| table.unavailable.is_none());
        let mut sum = Arc::clone(measured.next().or(stages.values().next())?);
        if stages.len() > 1 {
            let all = measured.fold(Self::clone(&sum), |sum, table| sum.plus(table));
            sum = Self { unavailable, ..all.longest_first() }.into();
        }
        Some(sum)
    }

    fn plus(mut self, other: &Self) -> Self {
        self.step = self.step.max(other.step);
        self.ranks.extend(&other.ranks);
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        self.idle_ns = self.idle_ns.zip(other.idle_ns).map(|(a, b)| a.saturating_add(b));
        self.kernels.extend_from_slice(&other.kernels);
        self.gaps.extend_from_slice(&other.gaps);
        self
    }

    fn longest_first(mut self) -> Self {
        self.kernels.sort_by_key(|kernel| Reverse(kernel.time_ns));
        self.kernels.truncate(MOST_KERNELS);
        self.gaps.sort_by_key(|gap| Reverse(gap.time_ns));
        self.gaps.truncate(MOST_GAPS);
        self
    }
}

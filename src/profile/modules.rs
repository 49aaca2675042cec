//! The module table: the figures of all ranks, added up by path.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::rank::Rank;
use super::tree::Union;
use super::window::{Window, add_aligned};
use super::{ModuleOnRank, ModuleRow, numerics, stats};
use crate::protocol::{Memory, ModuleDetail, ModuleInfo, ModuleSample, Passes, RankCoords};

const RANKS_SHOWN: usize = 16;

/// Builds the table. If not `complete`, some ranks are still unknown and no sum would be whole.
pub fn rows(ranks: &BTreeMap<u32, Rank>, complete: bool) -> Vec<ModuleRow> {
    let mut union = Union::default();
    let mut places = HashMap::new();
    let mut peers = HashMap::new();
    for rank in ranks.values() {
        let tree = Arc::as_ptr(&rank.tree);
        places.entry(tree).or_insert_with(|| union.add(&rank.tree));
        peers.entry((tree, rank.hello.coords.pipeline)).or_insert((rank, 0)).1 += 1;
    }
    let mut sums: Vec<Sum> = union.modules.iter().map(|_| Sum::default()).collect();
    for ((tree, _), (rank, count)) in peers {
        for (module, &place) in rank.tree.modules.iter().zip(&places[&tree]) {
            sums[place].runners += if rank.runs(module) { count } else { 0 };
        }
    }
    let mut by_stage: Vec<_> = ranks.iter().filter(|_| complete).collect();
    by_stage.sort_by_key(|(_, rank)| rank.hello.coords.activations());
    let step = common_step(ranks);
    for (&id, rank) in by_stage {
        let places = &places[&Arc::as_ptr(&rank.tree)];
        let samples = rank.latest.as_ref().map_or(&[][..], |sample| &sample.modules);
        let root = rank.tree.find("").and_then(|root| samples.iter().find(|s| s.module == root));
        let means = rank.window.mean_times(root.and_then(|root| rank.counts(root, step).1));
        let mut means = means.into_iter().enumerate();
        for sample in samples {
            let timed = sample.time_ns.and_then(|_| means.next());
            let sum = &mut sums[places[sample.module as usize]];
            sum.add_traffic(sample);
            if rank.runs(&rank.tree.modules[sample.module as usize]) {
                sum.add_work(id, rank.counts(sample, step), timed, &rank.window);
                sum.add_tensors(rank.hello.coords.activations(), sample);
            }
        }
        for detail in &rank.details {
            sums[places[detail.module as usize]].add_detail(rank, detail);
        }
    }
    let keys = union.sort_keys();
    let finish = |(sum, info): (Sum, _)| sum.finish(info, ranks.len() > 1);
    let rows = sums.into_iter().zip(union.modules).map(finish);
    match keys {
        Some(keys) => {
            keys.into_iter().zip(rows).collect::<BTreeMap<_, _>>().into_values().collect()
        }
        None => rows.collect(),
    }
}

/// The newest step that every rank has counted, if they still have one in common.
fn common_step(ranks: &BTreeMap<u32, Rank>) -> Option<u64> {
    let sampled = ranks.values().filter_map(|rank| rank.latest.as_ref());
    let step = sampled.map(|sample| sample.step).min()?;
    ranks.values().all(|rank| rank.has_counted(step)).then_some(step)
}

#[derive(Default)]
struct Sum {
    row: ModuleRow,
    /// How many ranks run the module. The next fields count those that reported each figure.
    runners: usize,
    calls: usize,
    flops: usize,
    times: usize,
    memories: usize,
    numerics: usize,
    /// Which part of the activations the last rank added holds, and the most that a rank with that
    /// part holds.
    part: Option<RankCoords>,
    part_memory: Option<Memory>,
}

impl Sum {
    /// `timed` is the module's column in the rank's window, and its mean time.
    fn add_work(
        &mut self,
        rank: u32,
        (calls, flops): (Option<u64>, Option<Passes>),
        timed: Option<(usize, Passes)>,
        window: &Window,
    ) {
        let row = &mut self.row;
        self.calls += usize::from(calls.is_some());
        row.calls = stats::add(row.calls, calls);
        if let Some(flops) = flops {
            self.flops += 1;
            *row.flops.get_or_insert_default() += flops;
        }
        if let Some((column, mean)) = timed {
            self.times += 1;
            *row.time_ns.get_or_insert_default() += mean;
            let totals: Vec<_> = window.history(column).map(|(time, _)| time.total()).collect();
            add_aligned(&mut row.recent_time_ns, totals.into_iter());
        }
        if flops.is_some() || timed.is_some() {
            row.ranks.push(ModuleOnRank { rank, flops, time_ns: timed.map(|(_, mean)| mean) });
        }
        if row.ranks.len() >= 2 * RANKS_SHOWN {
            keep_slowest(&mut row.ranks);
        }
    }

    /// Adds a rank's figures about tensors. Ranks must be added in order of their `part`.
    fn add_tensors(&mut self, part: RankCoords, sample: &ModuleSample) {
        let last = self.part.replace(part);
        let new_stage = last.is_none_or(|last| last.pipeline != part.pipeline);
        if last != Some(part) {
            self.close_part();
        }
        if let Some(memory) = sample.memory {
            self.memories += 1;
            let most = self.part_memory.get_or_insert_default();
            most.activations = most.activations.max(memory.activations);
            most.peak = most.peak.max(memory.peak);
        }
        if let Some(term) = &sample.numerics {
            self.numerics += 1;
            numerics::add(self.row.numerics.get_or_insert_default(), term, new_stage);
        }
    }

    fn add_traffic(&mut self, sample: &ModuleSample) {
        if let Some(traffic) = sample.traffic {
            let sum = self.row.traffic.get_or_insert_default();
            sum.bytes = sum.bytes.saturating_add(traffic.bytes);
            sum.blocked_ns = sum.blocked_ns.saturating_add(traffic.blocked_ns);
        }
    }

    /// Adds a rank's details, taking inputs from the first stage and outputs from the last.
    fn add_detail(&mut self, rank: &Rank, detail: &ModuleDetail) {
        let row = &mut self.row;
        if row.inputs.is_empty() {
            row.inputs.clone_from(&detail.inputs);
        }
        if !detail.outputs.is_empty() {
            row.outputs.clone_from(&detail.outputs);
        }
        if !rank.has_user_hook(detail.module) {
            return;
        }
        for (index, op) in detail.ops.iter().enumerate() {
            // Replicas list the same operations in the same order, so look there first.
            let same = (index..row.ops.len())
                .chain(0..index.min(row.ops.len()))
                .find(|&place| row.ops[place].pass == op.pass && row.ops[place].name == op.name);
            let Some(sum) = same.map(|place| &mut row.ops[place]) else {
                row.ops.push(op.clone());
                continue;
            };
            sum.calls = sum.calls.saturating_add(op.calls);
            sum.flops = sum.flops.zip(op.flops).map(|(a, b)| a.saturating_add(b));
            sum.time_ns = sum.time_ns.zip(op.time_ns).map(|(a, b)| a.saturating_add(b));
        }
    }

    fn close_part(&mut self) {
        if let Some(memory) = self.part_memory.take() {
            let sum = self.row.memory.get_or_insert_default();
            sum.activations = sum.activations.saturating_add(memory.activations);
            sum.peak = stats::add(sum.peak, memory.peak);
        }
    }

    /// Drops every group of figures that some rank has yet to report.
    fn finish(mut self, info: ModuleInfo, several_ranks: bool) -> ModuleRow {
        self.close_part();
        let mut row = ModuleRow { info, ..self.row };
        row.calls.take_if(|_| self.calls < self.runners);
        row.flops.take_if(|_| self.flops < self.runners);
        row.time_ns.take_if(|_| self.times < self.runners);
        row.memory.take_if(|_| self.memories < self.runners);
        row.numerics.take_if(|_| self.numerics < self.runners);
        if row.time_ns.is_none() {
            row.recent_time_ns.clear();
        }
        if !several_ranks || (row.flops.is_none() && row.time_ns.is_none()) {
            row.ranks.clear();
        }
        keep_slowest(&mut row.ranks);
        row.ranks.sort_by_key(|rank| rank.rank);
        row
    }
}

fn keep_slowest(ranks: &mut Vec<ModuleOnRank>) {
    if ranks.len() > RANKS_SHOWN {
        ranks.select_nth_unstable_by_key(RANKS_SHOWN, |rank| {
            (Reverse(rank.time_ns.as_ref().map(Passes::total)), rank.rank)
        });
        ranks.truncate(RANKS_SHOWN);
    }
}

//! The module table: the figures of all ranks, added up by path.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::counts::Count;
use super::module_layout::ModuleLayout;
use super::rank::Rank;
use super::window::add_aligned;
use super::{ModuleOnRank, ModuleRow, numerics, stats};
use crate::protocol::{Memory, ModuleSample, Passes, RankCoords};

const RANKS_SHOWN: usize = 16;

/// Builds the table. If not `complete`, some ranks are still unknown and no sum would be whole.
pub fn rows(layout: &ModuleLayout, ranks: &BTreeMap<u32, Rank>, complete: bool) -> Vec<ModuleRow> {
    let mut rows = layout.rows.clone();
    let mut tallies = vec![Tally::default(); rows.len()];
    let mut in_order: Vec<_> = ranks.iter().filter(|_| complete).collect();
    in_order.sort_by_key(|(_, rank)| rank.hello.coords.activations());
    let step = common_step(ranks);
    for (&id, rank) in in_order {
        let places = layout.places(rank);
        let samples = rank.latest.as_ref().map_or(&[][..], |sample| &sample.modules);
        let root = rank.tree.find("").and_then(|root| samples.iter().find(|s| s.module == root));
        let mut times =
            rank.window.module_times(root.and_then(|root| rank.counts(root, step).flops));
        for sample in samples {
            let timed = sample.time_ns.and_then(|_| times.next());
            let place = places[sample.module as usize];
            let (row, tally) = (&mut rows[place], &mut tallies[place]);
            add_traffic(row, sample);
            if rank.runs(&rank.tree.modules[sample.module as usize]) {
                let (count, coords) = (rank.counts(sample, step), rank.hello.coords);
                let flops = count.flops;
                let time_ns = timed.as_ref().map(|&(mean, _)| mean);
                row.estimated |= sample.estimated;
                tally.add_work(row, coords, count, timed);
                add_expert_tokens(row, coords, sample);
                tally.add_tensors(row, coords.activations(), sample);
                if ranks.len() > 1 && (flops.is_some() || time_ns.is_some()) {
                    row.ranks.push(ModuleOnRank { rank: id, flops, time_ns });
                    keep_slowest(&mut row.ranks, 2 * RANKS_SHOWN);
                }
            }
        }
    }
    for ((row, tally), &runners) in rows.iter_mut().zip(&mut tallies).zip(&layout.runners) {
        tally.finish(row, runners);
    }
    rows
}

/// The newest step that every rank has counted, if they still have one in common.
fn common_step(ranks: &BTreeMap<u32, Rank>) -> Option<u64> {
    let sampled = ranks.values().filter_map(|rank| rank.latest.as_ref());
    let step = sampled.map(|sample| sample.step).min()?;
    ranks.values().all(|rank| rank.has_counted(step)).then_some(step)
}

/// How many ranks have reported each of a module's figures, and its memory so far.
#[derive(Clone, Default)]
struct Tally {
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

impl Tally {
    /// `timed` is the module's mean time on the rank, and its time in each recent sample.
    fn add_work(
        &mut self,
        row: &mut ModuleRow,
        coords: RankCoords,
        Count { calls, flops, lower_bound }: Count,
        timed: Option<(Passes, Vec<u64>)>,
    ) {
        self.calls += usize::from(calls.is_some());
        // Ranks that split a layer or a sequence each take part in the same call.
        row.calls =
            stats::add(row.calls, calls.filter(|_| coords.tensor == 0 && coords.context == 0));
        row.lower_bound |= lower_bound;
        if let Some(flops) = flops {
            self.flops += 1;
            *row.flops.get_or_insert_default() += flops;
        }
        if let Some((mean, totals)) = timed {
            self.times += 1;
            *row.time_ns.get_or_insert_default() += mean;
            add_aligned(&mut row.recent_time_ns, totals);
        }
    }

    /// Adds a rank's figures about tensors. Ranks must be added in order of their `part`.
    fn add_tensors(&mut self, row: &mut ModuleRow, part: RankCoords, sample: &ModuleSample) {
        let last = self.part.replace(part);
        let new_stage = last.is_none_or(|last| last.pipeline != part.pipeline);
        if last != Some(part) {
            self.close_part(row);
        }
        if let Some(memory) = sample.memory {
            self.memories += 1;
            let most = self.part_memory.get_or_insert_default();
            most.activations = most.activations.max(memory.activations);
            most.peak = most.peak.max(memory.peak);
        }
        if let Some(term) = &sample.numerics {
            self.numerics += 1;
            numerics::add(row.numerics.get_or_insert_default(), term, new_stage);
        }
    }

    fn close_part(&mut self, row: &mut ModuleRow) {
        if let Some(memory) = self.part_memory.take() {
            let sum = row.memory.get_or_insert_default();
            sum.activations = sum.activations.saturating_add(memory.activations);
            sum.peak = stats::add(sum.peak, memory.peak);
        }
    }

    /// Drops every group of figures that one of the module's `runners` has yet to report.
    fn finish(&mut self, row: &mut ModuleRow, runners: usize) {
        self.close_part(row);
        row.calls.take_if(|_| self.calls < runners);
        row.flops.take_if(|_| self.flops < runners);
        row.time_ns.take_if(|_| self.times < runners);
        row.memory.take_if(|_| self.memories < runners);
        row.numerics.take_if(|_| self.numerics < runners);
        row.lower_bound &= row.flops.is_some();
        row.estimated &= row.time_ns.is_some();
        if self.calls < runners {
            row.expert_tokens.clear();
        }
        if row.time_ns.is_none() {
            row.recent_time_ns.clear();
        }
        if row.flops.is_none() && row.time_ns.is_none() {
            row.ranks.clear();
        }
        keep_slowest(&mut row.ranks, RANKS_SHOWN);
        row.ranks.sort_by_key(|rank| rank.rank);
    }
}

/// Tensor-parallel ranks route the same tokens, so only the first of them counts.
fn add_expert_tokens(row: &mut ModuleRow, coords: RankCoords, sample: &ModuleSample) {
    if coords.tensor == 0 {
        let experts = row.expert_tokens.len().max(sample.expert_tokens.len());
        row.expert_tokens.resize(experts, 0);
        for (sum, &tokens) in row.expert_tokens.iter_mut().zip(&sample.expert_tokens) {
            *sum = sum.saturating_add(tokens);
        }
    }
}

fn add_traffic(row: &mut ModuleRow, sample: &ModuleSample) {
    if let Some(traffic) = sample.traffic {
        let sum = row.traffic.get_or_insert_default();
        sum.bytes = sum.bytes.saturating_add(traffic.bytes);
        sum.blocked_ns = sum.blocked_ns.saturating_add(traffic.blocked_ns);
    }
}

/// Cuts the list down to the ranks that are shown, once it is longer than `limit`.
fn keep_slowest(ranks: &mut Vec<ModuleOnRank>, limit: usize) {
    if ranks.len() > limit {
        ranks.select_nth_unstable_by_key(RANKS_SHOWN, |rank| {
            (Reverse(rank.time_ns.as_ref().map(Passes::total)), rank.rank)
        });
        ranks.truncate(RANKS_SHOWN);
    }
}

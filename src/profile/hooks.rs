//! One inventory from those of all ranks.

use std::collections::{BTreeMap, HashMap};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::rank::Rank;
use super::{HookRow, stats};
use crate::protocol::HookInfo;

/// A hook's id is a hash of what it is and of how many like it come first. So it is the same on
/// every rank and after every attach, with no table of past hooks that could grow.
pub fn ids(hooks: &[HookInfo]) -> Vec<u64> {
    let mut seen = HashMap::with_capacity(hooks.len());
    let id = |hook: &HookInfo| {
        let texts =
            [Some(&hook.kind), Some(&hook.module), hook.function.as_ref(), hook.source.as_ref()];
        let identity = texts.iter().fold(hook.owner as u64, |seed, text| {
            xxh3_64_with_seed(text.map_or(b"", |text| text.as_bytes()), seed)
        });
        let occurrence: &mut u64 = seen.entry(identity).or_default();
        *occurrence += 1;
        // Readers that hold JSON numbers as doubles keep 53 bits.
        xxh3_64_with_seed(&occurrence.to_le_bytes(), identity) >> 11
    };
    hooks.iter().map(id).collect()
}

/// The hooks of one module.
#[derive(Default)]
struct Chain {
    /// Rows in firing order.
    order: Vec<usize>,
    /// The rank that was last seen to hold one of them, and which row that was.
    last_seen: Option<(u32, usize)>,
}

/// The rows of a module stand together, in firing order.
pub fn rows(ranks: &BTreeMap<u32, Rank>) -> Vec<HookRow> {
    let samples = ranks.values().filter_map(|rank| rank.latest.as_ref());
    let step_ns: f64 = samples.map(|sample| sample.time_ns as f64).sum();
    let mut rows: Vec<(HookRow, Option<u64>)> = Vec::new();
    let mut chains: Vec<Chain> = Vec::new();
    let mut chain_of_module = HashMap::new();
    let mut places = HashMap::new();
    for (&rank_id, rank) in ranks {
        for (index, (hook, &id)) in rank.hooks.iter().zip(&rank.hook_ids).enumerate() {
            let &mut (row, chain) = places.entry(id).or_insert_with(|| {
                let chain = *chain_of_module.entry(&hook.module).or_insert_with(|| {
                    chains.push(Chain::default());
                    chains.len() - 1
                });
                chains[chain].insert(rank_id, rows.len());
                let row =
                    HookRow { id, info: hook.clone(), calls: None, cost_ns: None, share: None };
                rows.push((row, None));
                (rows.len() - 1, chain)
            });
            chains[chain].last_seen = Some((rank_id, row));
            if let Some(cost) = rank.latest.as_ref().and_then(|sample| sample.hooks[index]) {
                let (row, step_cost_ns) = &mut rows[row];
                row.calls = stats::add(row.calls, Some(cost.calls));
                row.cost_ns = stats::add(row.cost_ns, Some(cost.cost_ns));
                *step_cost_ns = stats::add(*step_cost_ns, Some(cost.step_cost_ns));
            }
        }
    }
    let with_share = |(row, step_cost_ns): (HookRow, Option<u64>)| {
        let share = step_cost_ns.and_then(|cost| stats::ratio(cost as f64, step_ns));
        Some(HookRow { share, ..row })
    };
    let mut rows: Vec<_> = rows.into_iter().map(with_share).collect();
    chains.iter().flat_map(|chain| &chain.order).filter_map(|&row| rows[row].take()).collect()
}

impl Chain {
    /// Puts a new row right after the one that fires before it on this rank.
    fn insert(&mut self, rank: u32, row: usize) {
        let before = self.last_seen.filter(|&(seen_on, _)| seen_on == rank);
        let place = before.and_then(|(_, before)| self.order.iter().rposition(|&r| r == before));
        self.order.insert(place.map_or(0, |place| place + 1), row);
    }
}

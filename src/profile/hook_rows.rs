//! The one inventory that the hooks of all ranks make together.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{HookRow, Inventory, Rank, stats};
use crate::protocol::HookInfo;

/// The hook rows of all ranks, grouped by module and in firing order.
pub fn rows(ranks: &BTreeMap<u32, Rank>) -> Vec<HookRow> {
    let mut union = Union::default();
    let mut places = HashMap::new();
    let mut step_ns = 0.0;
    for rank in ranks.values() {
        let places = places
            .entry(Arc::as_ptr(&rank.inventory))
            .or_insert_with(|| union.add(&rank.inventory));
        let Some(sample) = &rank.latest else { continue };
        step_ns += rank.recent().step_ns().unwrap_or(sample.time_ns as f64);
        for (&place, cost) in places.iter().zip(&sample.hooks) {
            let Some(cost) = cost else { continue };
            let (row, step_cost_ns) = &mut union.rows[place];
            row.calls = stats::add(row.calls, Some(cost.calls));
            row.cost_ns = stats::add(row.cost_ns, Some(cost.cost_ns));
            *step_cost_ns = stats::add(*step_cost_ns, Some(cost.step_cost_ns));
        }
    }
    let with_share = |(row, step_cost_ns): (HookRow, Option<u64>)| {
        let share = step_cost_ns.and_then(|cost| stats::ratio(cost as f64, step_ns));
        Some(HookRow { share, ..row })
    };
    let mut rows: Vec<_> = union.rows.into_iter().map(with_share).collect();
    union.chains.iter().flatten().filter_map(|&row| rows[row].take()).collect()
}

#[derive(Default)]
struct Union<'a> {
    /// The rows, each with its hook's cost in the sampled step.
    rows: Vec<(HookRow, Option<u64>)>,
    by_id: HashMap<u64, usize>,
    /// For each module, its rows in firing order.
    chains: Vec<Vec<usize>>,
    chain_of_module: HashMap<&'a str, usize>,
}

impl<'a> Union<'a> {
    /// Returns the row of each hook. A new one goes right after the one that fires before it.
    fn add(&mut self, inventory: &'a Inventory) -> Vec<usize> {
        let mut last_of_chain = HashMap::new();
        let place = |(hook, &id): (&'a HookInfo, &u64)| {
            let chain = *self.chain_of_module.entry(&hook.module).or_insert_with(|| {
                self.chains.push(Vec::new());
                self.chains.len() - 1
            });
            let row = *self.by_id.entry(id).or_insert_with(|| {
                let order = &mut self.chains[chain];
                let before = last_of_chain.get(&chain);
                let before = before.and_then(|before| order.iter().rposition(|row| row == before));
                order.insert(before.map_or(0, |before| before + 1), self.rows.len());
                let info = hook.clone();
                self.rows
                    .push((HookRow { id, info, calls: None, cost_ns: None, share: None }, None));
                self.rows.len() - 1
            });
            last_of_chain.insert(chain, row);
            row
        };
        inventory.hooks.iter().zip(&inventory.ids).map(place).collect()
    }
}

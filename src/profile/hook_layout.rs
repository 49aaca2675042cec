//! The hook table: one row for each hook in the inventories of all ranks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{HookRow, Rank, stats};

#[derive(Clone)]
pub struct HookLayout {
    /// The rows without figures, grouped by module and in firing order.
    rows: Vec<HookRow>,
    /// For each distinct inventory, by its address, the row of each hook.
    places: HashMap<usize, Vec<usize>>,
}

impl HookLayout {
    pub fn new(ranks: &BTreeMap<u32, Rank>) -> Self {
        let distinct: HashMap<_, _> = ranks.values().rev().map(|it| (address(it), it)).collect();
        let (mut infos, mut chain_of_module) = (HashMap::new(), HashMap::new());
        // For each module, the ids of its hooks in firing order.
        let mut chains = Vec::<Vec<u64>>::new();
        for rank in ranks.values().filter(|&rank| std::ptr::eq(rank, distinct[&address(rank)])) {
            let mut last_of_chain = HashMap::new();
            for (hook, &id) in rank.inventory.hooks.iter().zip(&rank.inventory.ids) {
                let chain = *chain_of_module.entry(&hook.module).or_insert_with(|| {
                    chains.push(Vec::new());
                    chains.len() - 1
                });
                let before = last_of_chain.insert(chain, id);
                // A new hook goes right after the one that fires before it.
                if infos.insert(id, hook).is_none() {
                    let before =
                        before.and_then(|it| chains[chain].iter().rposition(|&id| id == it));
                    chains[chain].insert(before.map_or(0, |before| before + 1), id);
                }
            }
        }
        let ids = chains.concat();
        let row_of: HashMap<_, _> = ids.iter().zip(0..).collect();
        let places = |rank: &Rank| rank.inventory.ids.iter().map(|id| row_of[id]).collect();
        let row = |&id| HookRow {
            id,
            info: infos[&id].clone().into(),
            calls: None,
            cost_ns: None,
            share: None,
        };
        Self {
            rows: ids.iter().map(row).collect(),
            places: distinct.into_iter().map(|(address, rank)| (address, places(rank))).collect(),
        }
    }

    /// The rows, with the figures of all ranks added up.
    pub fn rows(&self, ranks: &BTreeMap<u32, Rank>) -> Vec<HookRow> {
        let mut rows = self.rows.clone();
        let (mut step_ns, mut step_costs_ns) = (0.0, vec![None; rows.len()]);
        for rank in ranks.values() {
            let Some(sample) = &rank.latest else { continue };
            step_ns += rank.recent().step_ns().unwrap_or(sample.time_ns as f64);
            for (&place, cost) in self.places[&address(rank)].iter().zip(&sample.hooks) {
                let (row, Some(cost)) = (&mut rows[place], cost) else { continue };
                row.calls = stats::add(row.calls, Some(cost.calls));
                row.cost_ns = stats::add(row.cost_ns, Some(cost.cost_ns));
                step_costs_ns[place] = stats::add(step_costs_ns[place], Some(cost.step_cost_ns));
            }
        }
        for (row, cost_ns) in rows.iter_mut().zip(step_costs_ns) {
            row.share = cost_ns.and_then(|cost| stats::ratio(cost as f64, step_ns));
        }
        rows
    }
}

fn address(rank: &Rank) -> usize {
    Arc::as_ptr(&rank.inventory).addr()
}

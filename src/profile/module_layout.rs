//! The module table without its figures: one row for each path in the trees of all ranks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::{ModuleRow, Rank, Tree, lower_bounds, tree_union};
use crate::protocol::{ModuleDetail, ModuleInfo, Op};

#[derive(Clone)]
pub struct ModuleLayout {
    /// The rows, with their shapes and operations.
    pub rows: Vec<ModuleRow>,
    /// For each row, how many ranks run its module.
    pub runners: Vec<usize>,
    /// For each distinct tree, by its address, the row of each module.
    places: HashMap<usize, Vec<usize>>,
}

impl ModuleLayout {
    /// If not `complete`, some ranks are still unknown, so operations are not added up.
    pub fn new(ranks: &BTreeMap<u32, Rank>, complete: bool) -> Self {
        let (mut trees, mut seen, mut peers) = (Vec::new(), HashSet::new(), BTreeMap::new());
        for rank in ranks.values() {
            trees.extend(seen.insert(address(&rank.tree)).then_some(&*rank.tree));
            let key = (address(&rank.tree), rank.hello.coords.pipeline);
            peers.entry(key).or_insert((rank, 0)).1 += 1;
        }
        let modules = tree_union::union(&trees);
        let row_of: HashMap<_, _> = modules.iter().map(|module| &module.path).zip(0..).collect();
        let rows_of = |tree: &Tree| tree.modules.iter().map(|it| row_of[&it.path]).collect();
        let places: HashMap<_, Vec<usize>> =
            trees.iter().map(|tree| (address(tree), rows_of(tree))).collect();
        let blank = ModuleRow::default();
        let row = |info: ModuleInfo| ModuleRow { info: info.into(), ..blank.clone() };
        let mut rows: Vec<_> = modules.into_iter().map(row).collect();
        let mut runners = vec![0; rows.len()];
        for (rank, count) in peers.into_values() {
            for (module, &place) in rank.tree.modules.iter().zip(&places[&address(&rank.tree)]) {
                runners[place] += if rank.runs(module) { count } else { 0 };
            }
        }
        let mut by_stage: Vec<_> = ranks.values().filter(|_| complete).collect();
        by_stage.sort_by_key(|rank| rank.hello.coords.pipeline);
        for rank in by_stage {
            let places = &places[&address(&rank.tree)];
            for detail in &rank.details {
                add_detail(&mut rows[places[detail.module as usize]], rank, detail);
            }
        }
        lower_bounds::mark(&mut rows);
        Self { rows, runners, places }
    }

    /// The row of each of the rank's modules.
    pub fn places(&self, rank: &Rank) -> &[usize] {
        &self.places[&address(&rank.tree)]
    }
}

fn address(tree: &Tree) -> usize {
    std::ptr::from_ref(tree).addr()
}

/// Adds a rank's details, taking inputs from the first stage and outputs from the last.
fn add_detail(row: &mut ModuleRow, rank: &Rank, detail: &ModuleDetail) {
    if row.inputs.is_empty() {
        row.inputs = detail.inputs.clone().into();
    }
    if !detail.outputs.is_empty() && *row.outputs != detail.outputs {
        row.outputs = detail.outputs.clone().into();
    }
    if rank.hooked[detail.module as usize] != 0 {
        Op::add_all(Arc::make_mut(&mut row.ops), &detail.ops);
    }
}

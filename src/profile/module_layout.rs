//! The module table without its figures: one row for each path in the trees of all ranks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{ModuleRow, Rank, Tree};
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
        let (mut union, mut places) = (Union::default(), HashMap::new());
        let mut peers = BTreeMap::new();
        for rank in ranks.values() {
            places.entry(address(rank)).or_insert_with(|| union.add(&rank.tree));
            peers.entry((address(rank), rank.hello.coords.pipeline)).or_insert((rank, 0)).1 += 1;
        }
        let mut order: Vec<_> = (0..union.modules.len()).collect();
        // The modules of one tree are in order, but those that another tree adds come last.
        if places.values().any(|tree| (1..order.len()).contains(&tree.len())) {
            order.sort_by_cached_key(|&index| union.sort_key(index));
            let row_of: HashMap<_, _> = order.iter().zip(0..).collect();
            places.values_mut().flatten().for_each(|place| *place = row_of[place]);
        }
        let infos = order.iter().map(|&index| std::mem::take(&mut union.modules[index]).into());
        let blank = ModuleRow::default();
        let mut rows: Vec<_> = infos.map(|info| ModuleRow { info, ..blank.clone() }).collect();
        let mut runners = vec![0; rows.len()];
        for (rank, count) in peers.into_values() {
            for (module, &place) in rank.tree.modules.iter().zip(&places[&address(rank)]) {
                runners[place] += if rank.runs(module) { count } else { 0 };
            }
        }
        let mut by_stage: Vec<_> = ranks.values().filter(|_| complete).collect();
        by_stage.sort_by_key(|rank| rank.hello.coords.pipeline);
        for rank in by_stage {
            let places = &places[&address(rank)];
            for detail in &rank.details {
                add_detail(&mut rows[places[detail.module as usize]], rank, detail);
            }
        }
        Self { rows, runners, places }
    }

    /// The row of each of the rank's modules.
    pub fn places(&self, rank: &Rank) -> &[usize] {
        &self.places[&address(rank)]
    }
}

fn address(rank: &Rank) -> usize {
    Arc::as_ptr(&rank.tree).addr()
}

/// Adds a rank's details, taking inputs from the first stage and outputs from the last.
fn add_detail(row: &mut ModuleRow, rank: &Rank, detail: &ModuleDetail) {
    if row.inputs.is_empty() {
        row.inputs = detail.inputs.clone().into();
    }
    if !detail.outputs.is_empty() && *row.outputs != detail.outputs {
        row.outputs = detail.outputs.clone().into();
    }
    if rank.has_user_hook(detail.module) {
        Op::add_all(Arc::make_mut(&mut row.ops), &detail.ops);
    }
}

/// The paths above this one, nearest first and the root last.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    let dotted = path.rmatch_indices('.').map(|(end, _)| &path[..end]);
    dotted.chain((!path.is_empty()).then_some(""))
}

/// The union of several trees, by path.
#[derive(Default)]
struct Union<'a> {
    modules: Vec<ModuleInfo>,
    by_path: HashMap<&'a str, usize>,
}

impl<'a> Union<'a> {
    /// Returns the place in the union of each of the tree's modules.
    fn add(&mut self, tree: &'a Tree) -> Vec<usize> {
        let known = self.modules.len();
        tree.modules.iter().map(|module| self.place(module, known)).collect()
    }

    fn place(&mut self, module: &'a ModuleInfo, known: usize) -> usize {
        if let Some(&index) = self.by_path.get(module.path.as_str()) {
            let stages = &mut self.modules[index].stages;
            if *stages != module.stages {
                stages.extend(&module.stages);
                stages.sort_unstable();
                stages.dedup();
            }
            return index;
        }
        if known > 0 {
            self.graft(module, known);
        }
        self.by_path.insert(&module.path, self.modules.len());
        self.modules.push(module.clone());
        self.modules.len() - 1
    }

    /// A branch that earlier ranks lack adds its parameters to everything above it.
    fn graft(&mut self, branch: &ModuleInfo, known: usize) {
        let above = ancestors(&branch.path).filter_map(|path| self.by_path.get(path).copied());
        for index in above.take_while(|&index| index < known) {
            let module = &mut self.modules[index];
            module.params = module.params.saturating_add(branch.params);
            module.trainable = module.trainable.saturating_add(branch.trainable);
        }
    }

    /// A key that sorts a module after its parent and before its parent's next sibling.
    fn sort_key(&self, index: usize) -> Vec<usize> {
        let above = ancestors(&self.modules[index].path).filter_map(|path| self.by_path.get(path));
        let mut key: Vec<_> = std::iter::once(index).chain(above.copied()).collect();
        key.reverse();
        key
    }
}

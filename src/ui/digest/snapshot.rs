//! The digest of one snapshot.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use super::Tree;
use super::figures::Sheet;
use super::hooks::{Costs, Placement};
use super::operations::Branches;
use crate::profile::Snapshot;
use crate::protocol::Op;
use crate::ui::figures::achieved;

#[derive(Default)]
pub struct Digest {
    pub snapshot: Arc<Snapshot>,
    /// Digests share an unchanged `tree` and `placement`, so comparing pointers detects a change.
    pub tree: Arc<Tree>,
    pub placement: Arc<Placement>,
    /// Few views need `costs` and `own`, so they are made when first asked for.
    costs: OnceLock<Costs>,
    own: OnceLock<Sheet>,
    pub inclusive: Sheet,
    /// The highest rate of any module, in FLOP/s.
    pub highest_rate: f64,
    pub has_numerics: bool,
    branches: Arc<Branches>,
}

impl Digest {
    /// The digest of the next snapshot, which reuses the parts that have not changed.
    pub fn next(&self, snapshot: Arc<Snapshot>) -> Self {
        let Snapshot { modules, hooks, .. } = &*snapshot;
        let pairs = || self.snapshot.modules.iter().zip(modules);
        let [old_ids, ids] = [&self.snapshot.hooks, hooks].map(|all| all.iter().map(|it| it.id));
        let same_tree = self.snapshot.modules.len() == modules.len()
            && pairs().all(|(old, new)| old.info == new.info || old.info.path == new.info.path);
        let tree = if same_tree { self.tree.clone() } else { Arc::new(Tree::new(modules)) };
        let placement = match same_tree && old_ids.eq(ids) {
            true => self.placement.clone(),
            false => Arc::new(Placement::new(hooks, &tree)),
        };
        let inclusive = Sheet::inclusive(modules);
        let rates = inclusive.modules.iter().filter_map(|it| achieved(it.flops, it.time_ns));
        let branches = match same_tree && pairs().all(|(old, new)| old.ops == new.ops) {
            true => self.branches.clone(),
            false => Arc::new(Branches::new(modules, &tree)),
        };
        Self {
            costs: OnceLock::new(),
            own: OnceLock::new(),
            highest_rate: rates.fold(0.0, f64::max),
            has_numerics: modules.iter().any(|module| module.numerics.is_some()),
            branches,
            snapshot,
            tree,
            placement,
            inclusive,
        }
    }

    /// A module's operations: uncounted ones first, as no total has them, and then the slowest.
    pub fn operations(&self, module: usize, own: bool) -> Vec<Op> {
        let mut sums = Vec::new();
        match own {
            true => Op::add_all(&mut sums, &self.snapshot.modules[module].ops),
            false => sums = self.branches.sum(module, &self.snapshot.modules, &self.tree),
        }
        sums.sort_by_key(|op| (op.flops.is_some(), Reverse((op.time_ns, op.flops))));
        sums
    }

    pub fn sheet(&self, own: bool) -> &Sheet {
        if own { self.own.get_or_init(|| self.inclusive.own(&self.tree)) } else { &self.inclusive }
    }

    pub fn costs(&self) -> &Costs {
        self.costs.get_or_init(|| Costs::new(&self.snapshot.hooks))
    }

    pub fn has_memory(&self) -> bool {
        self.inclusive.most.activations.is_some()
    }
}

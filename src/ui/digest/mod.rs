//! A snapshot, with everything that is derived by walking its modules or hooks.
//!
//! A digest is made ahead of the frame, which then reads only the rows that it draws. So neither a
//! frame nor a key slows down much with the size of the model.

mod figures;
mod hooks;
mod operations;
mod tree;

use std::sync::Arc;

pub use figures::{Figures, Sheet};
pub use hooks::{MARKS, Total};
pub use tree::Tree;

use super::figures::achieved;
use crate::export::diff::noise;
use crate::profile::{Mean, Snapshot};
use hooks::{Costs, Placement};

#[derive(Default)]
pub struct Digest {
    pub snapshot: Arc<Snapshot>,
    /// Digests share an unchanged `tree` and `placement`, so comparing pointers detects a change.
    pub tree: Arc<Tree>,
    pub placement: Arc<Placement>,
    pub costs: Costs,
    pub inclusive: Sheet,
    pub own: Sheet,
    /// The mean and spread of each module's recent times.
    pub noise: Vec<Mean>,
    /// The highest rate of any module, in FLOP/s.
    pub highest_rate: f64,
    pub has_numerics: bool,
    branches: operations::Sums,
}

impl Digest {
    /// The digest of the next snapshot, which reuses the parts that have not changed.
    pub fn next(&self, snapshot: Snapshot) -> Self {
        let Snapshot { modules, hooks, .. } = &snapshot;
        let [old_paths, paths] =
            [&self.snapshot.modules, modules].map(|all| all.iter().map(|it| &it.info.path));
        let [old_ids, ids] = [&self.snapshot.hooks, hooks].map(|all| all.iter().map(|it| it.id));
        let same_tree = old_paths.eq(paths);
        let tree = if same_tree { self.tree.clone() } else { Arc::new(Tree::new(modules)) };
        let placement = match same_tree && old_ids.eq(ids) {
            true => self.placement.clone(),
            false => Arc::new(Placement::new(hooks, &tree)),
        };
        let inclusive = Sheet::inclusive(modules);
        let rates = inclusive.modules.iter().filter_map(|it| achieved(it.flops, it.time_ns));
        let mut digest = Self {
            costs: Costs::new(hooks),
            own: inclusive.own(&tree),
            noise: modules.iter().map(noise).collect(),
            highest_rate: rates.fold(0.0, f64::max),
            has_numerics: modules.iter().any(|module| module.numerics.is_some()),
            branches: operations::Sums::new(),
            snapshot: Arc::new(snapshot),
            tree,
            placement,
            inclusive,
        };
        digest.sum_large_branches();
        digest
    }

    pub fn sheet(&self, own: bool) -> &Sheet {
        if own { &self.own } else { &self.inclusive }
    }

    pub fn has_memory(&self) -> bool {
        self.inclusive.most.activations.is_some()
    }
}

//! A rank's hooks. Their kinds are whatever the source calls them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tinyvec::TinyVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::stats;
use super::tree::Tree;
use crate::protocol::{HookCost, HookInfo, Owner};

/// A time for each kind. A snapshot reads thousands of these, so the usual two kinds lie in place.
pub type HookTimes = TinyVec<[(Arc<str>, u64); 2]>;

#[derive(Default)]
pub struct Inventory {
    pub hooks: Vec<HookInfo>,
    pub ids: Vec<u64>,
    /// The distinct kinds of user hook, sorted, and as many as a module's mask has bits.
    pub kinds: Vec<Arc<str>>,
    /// For each user hook, its index in `kinds`.
    kind_of: Vec<Option<usize>>,
}

impl Inventory {
    pub fn new(hooks: Vec<HookInfo>) -> Self {
        let user_kinds = hooks.iter().map(|it| (it.owner == Owner::User).then_some(&*it.kind));
        let distinct: BTreeSet<_> = user_kinds.clone().flatten().collect();
        let kinds: Vec<Arc<str>> =
            distinct.into_iter().take(u64::BITS as usize).map(Arc::from).collect();
        let kind_of =
            user_kinds.map(|kind| kinds.iter().position(|it| Some(&**it) == kind)).collect();
        Self { ids: ids(&hooks), kinds, kind_of, hooks }
    }

    /// For each module of the tree, a mask with a bit for each of `kinds` that is on it.
    pub fn masks(&self, tree: &Tree) -> Vec<u64> {
        let mut masks = vec![0; tree.modules.len()];
        for (hook, &kind) in self.hooks.iter().zip(&self.kind_of) {
            if let Some((module, kind)) = tree.find(&hook.module).zip(kind) {
                masks[module as usize] |= 1 << kind;
            }
        }
        masks
    }

    pub fn has(&self, kind: &str) -> bool {
        self.kinds.iter().any(|it| &**it == kind)
    }

    pub fn kinds_in(&self, mask: u64) -> impl Iterator<Item = &str> {
        self.kinds.iter().enumerate().filter(move |(bit, _)| mask >> bit & 1 == 1).map(|it| &**it.1)
    }

    /// Adds up the hooks' costs per step, by kind.
    pub fn costs(&self, of_hooks: &[Option<HookCost>]) -> HookTimes {
        let mut sums = vec![None; self.kinds.len()];
        for (&kind, cost) in self.kind_of.iter().zip(of_hooks) {
            if let Some(kind) = kind {
                sums[kind] = stats::add(sums[kind], cost.map(|cost| cost.step_cost_ns));
            }
        }
        self.kinds.iter().zip(sums).filter_map(|(kind, sum)| Some((kind.clone(), sum?))).collect()
    }

    /// The replicas of a stage send the same hooks, so they hold one copy between them.
    pub fn shared(newest: &mut Arc<Self>, hooks: &[HookInfo]) -> Arc<Self> {
        if newest.hooks != hooks {
            *newest = Arc::new(Self::new(hooks.to_vec()));
        }
        newest.clone()
    }
}

/// A hook's id is a hash of what it is and of how many like it come first. So it is the same on
/// every rank and after every attach, with no table of past hooks that could grow.
fn ids(hooks: &[HookInfo]) -> Vec<u64> {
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

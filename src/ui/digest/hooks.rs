//! Where a snapshot's hooks sit in the tree, and what they cost together.

use super::Tree;
use crate::profile::HookRow;
use crate::protocol::Owner;
use crate::ui::theme::owner;

/// The letter and name of each class of hook, in the order of the bits of `Placement::marks`.
pub const MARKS: [(&str, &str, Owner); 8] = [
    ("F", "flops", Owner::User),
    ("T", "time", Owner::User),
    ("M", "memory", Owner::User),
    ("N", "numerics", Owner::User),
    ("K", "kernels", Owner::User),
    ("Z", "ZeRO", Owner::Zero),
    ("P", "pipeline", Owner::Pipeline),
    ("X", "foreign", Owner::Foreign),
];

#[derive(Default)]
pub struct Placement {
    /// For each module, a bit for each class of hook that it has.
    pub marks: Vec<u8>,
    /// For each hook, the index of its module.
    modules: Vec<Option<usize>>,
}

impl Placement {
    pub fn new(hooks: &[HookRow], tree: &Tree) -> Self {
        let modules: Vec<_> = hooks.iter().map(|hook| tree.find(&hook.info.module)).collect();
        let mut marks = vec![0; tree.nodes.len()];
        for (HookRow { info, .. }, module) in hooks.iter().zip(&modules) {
            let bit = MARKS.iter().position(|&(_, name, owner)| {
                owner == info.owner && (owner != Owner::User || name == info.kind)
            });
            if let Some((module, bit)) = module.zip(bit) {
                marks[module] |= 1 << bit;
            }
        }
        Self { marks, modules }
    }

    pub fn has(&self, module: usize, kind: &str) -> bool {
        is_among(kind, self.marks[module])
    }

    pub fn has_anywhere(&self, kind: &str) -> bool {
        is_among(kind, self.marks.iter().fold(0, |all, marks| all | marks))
    }

    /// The indices of a module's hooks.
    pub fn on(&self, module: usize) -> impl Iterator<Item = usize> {
        (0..self.modules.len()).filter(move |&hook| self.modules[hook] == Some(module))
    }
}

fn is_among(kind: &str, marks: u8) -> bool {
    let bit = MARKS.iter().position(|(_, name, _)| *name == kind);
    bit.is_some_and(|bit| marks >> bit & 1 == 1)
}

#[derive(Default)]
pub struct Costs {
    pub totals: Vec<Total>,
    pub largest_share: f64,
}

/// The total for the hooks of one owner, or for one kind of user hook.
pub struct Total {
    pub owner: Owner,
    pub name: String,
    pub count: usize,
    pub share: Option<f64>,
}

impl Costs {
    pub fn new(hooks: &[HookRow]) -> Self {
        let mut totals: Vec<Total> = Vec::new();
        for &HookRow { ref info, share, .. } in hooks {
            let name = if info.owner == Owner::User { &info.kind } else { owner(info.owner).0 };
            if let Some(total) = totals.iter_mut().find(|total| total.name == name) {
                total.count += 1;
                total.share = total.share.into_iter().chain(share).reduce(|a, b| a + b);
            } else {
                totals.push(Total { owner: info.owner, name: name.into(), count: 1, share });
            }
        }
        totals.sort_by_key(|total| total.owner);
        let largest_share = hooks.iter().filter_map(|hook| hook.share).fold(0.0, f64::max);
        Self { totals, largest_share }
    }
}

//! The shape of a snapshot's module list, and what follows from it: self figures and hook marks.

use std::collections::HashMap;

use crate::profile::{HookRow, ModuleRow, Snapshot};
use crate::protocol::{Owner, Passes, Traffic};

/// The letter and name of each class of hook, in the order of the bits of `Tree::marks`.
pub const MARKS: [(&str, &str, Owner); 7] = [
    ("F", "flops", Owner::User),
    ("T", "time", Owner::User),
    ("M", "memory", Owner::User),
    ("N", "numerics", Owner::User),
    ("Z", "ZeRO", Owner::Zero),
    ("P", "pipeline", Owner::Pipeline),
    ("X", "foreign", Owner::Foreign),
];

#[derive(Default)]
pub struct Node {
    /// Always earlier in the list.
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub depth: usize,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub roots: Vec<usize>,
    /// Each module's figures less those of the modules below it that were measured.
    pub own: Vec<Figures>,
    pub marks: Vec<u8>,
    by_path: HashMap<String, usize>,
}

impl Tree {
    pub fn new(modules: &[ModuleRow]) -> Self {
        let mut tree = Self::default();
        for (index, module) in modules.iter().enumerate() {
            let path = &module.info.path;
            let above = path.rmatch_indices('.').map(|(end, _)| &path[..end]).chain([""]);
            let parent = above.filter(|above| above != path).find_map(|above| tree.find(above));
            let depth = parent.map_or(0, |parent| tree.nodes[parent].depth + 1);
            parent.map_or(&mut tree.roots, |parent| &mut tree.nodes[parent].children).push(index);
            tree.nodes.push(Node { parent, children: Vec::new(), depth });
            tree.by_path.insert(path.clone(), index);
        }
        tree
    }

    pub fn find(&self, path: &str) -> Option<usize> {
        self.by_path.get(path).copied()
    }

    /// The module, then its parent, and so on up.
    pub fn lineage(&self, module: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(module), |&module| self.nodes[module].parent)
    }

    /// The module and everything below it.
    pub fn subtree(&self, module: usize) -> impl Iterator<Item = usize> {
        let mut pending = vec![module];
        std::iter::from_fn(move || {
            let next = pending.pop()?;
            pending.extend(self.nodes[next].children.iter().rev());
            Some(next)
        })
    }

    pub fn has_hook(&self, module: usize, kind: &str) -> bool {
        let bit = MARKS.iter().position(|(_, name, _)| *name == kind);
        bit.is_some_and(|bit| self.marks[module] >> bit & 1 == 1)
    }

    pub fn mark(&mut self, hooks: &[HookRow]) {
        self.marks = vec![0; self.nodes.len()];
        for HookRow { info, .. } in hooks {
            let bit = MARKS.iter().position(|&(_, name, owner)| {
                owner == info.owner && (owner != Owner::User || name == info.kind)
            });
            if let Some((module, bit)) = self.find(&info.module).zip(bit) {
                self.marks[module] |= 1 << bit;
            }
        }
    }

    pub fn measure(&mut self, snapshot: &Snapshot) {
        // Going up from the leaves, each entry holds the sum below a module until its turn comes.
        self.own.clear();
        self.own.resize(self.nodes.len(), Figures::default());
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let (whole, below) = (Figures::of(&snapshot.modules[index]), self.own[index]);
            self.own[index] = whole.less(below);
            self.own[index].peak = whole.peak.filter(|_| node.children.is_empty());
            if let Some(parent) = node.parent {
                self.own[parent].add(whole.or(below));
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub params: u64,
    pub flops: Option<Passes>,
    pub time_ns: Option<Passes>,
    pub activations: Option<u64>,
    /// Peaks do not add up, so only a leaf has one of its own.
    pub peak: Option<u64>,
    pub traffic: Option<Traffic>,
}

impl Figures {
    pub fn of(module: &ModuleRow) -> Self {
        Self {
            params: module.info.params,
            flops: module.flops,
            time_ns: module.time_ns,
            activations: module.memory.map(|memory| memory.activations),
            peak: module.memory.and_then(|memory| memory.peak),
            traffic: module.traffic,
        }
    }

    pub fn total_ns(&self) -> Option<u64> {
        self.time_ns.as_ref().map(Passes::total)
    }

    pub fn total_flops(&self) -> Option<u64> {
        self.flops.as_ref().map(Passes::total)
    }

    /// Takes from the other each group that this one lacks.
    fn or(self, other: Self) -> Self {
        Self {
            flops: self.flops.or(other.flops),
            time_ns: self.time_ns.or(other.time_ns),
            activations: self.activations.or(other.activations),
            traffic: self.traffic.or(other.traffic),
            ..self
        }
    }

    fn add(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add).or(other);
    }

    fn less(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// A group that this one lacks stays unknown.
    fn combine(self, other: Self, with: impl Fn(u64, u64) -> u64) -> Self {
        let passes = |ours: Option<Passes>, theirs: Option<Passes>| {
            let (ours, theirs) = (ours?, theirs.unwrap_or_default());
            Some(Passes {
                forward: with(ours.forward, theirs.forward),
                backward: with(ours.backward, theirs.backward),
                recompute: with(ours.recompute, theirs.recompute),
            })
        };
        let traffic = other.traffic.unwrap_or_default();
        Self {
            params: with(self.params, other.params),
            flops: passes(self.flops, other.flops),
            time_ns: passes(self.time_ns, other.time_ns),
            activations: self.activations.map(|ours| with(ours, other.activations.unwrap_or(0))),
            peak: None,
            traffic: self.traffic.map(|ours| Traffic {
                bytes: with(ours.bytes, traffic.bytes),
                blocked_ns: with(ours.blocked_ns, traffic.blocked_ns),
            }),
        }
    }
}

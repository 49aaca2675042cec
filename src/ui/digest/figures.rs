//! The figures of every module, inclusive or self, side by side in memory.

use super::Tree;
use crate::export::marks::Marks;
use crate::profile::ModuleRow;
use crate::protocol::{Passes, Traffic};

#[derive(Default)]
pub struct Sheet {
    pub modules: Vec<Figures>,
    pub most: Extremes,
}

/// The largest figures of a sheet, which set the units of its table and the length of its bars.
#[derive(Default)]
pub struct Extremes {
    pub flops: u64,
    pub pass_ns: u64,
    pub total_ns: u64,
    pub activations: Option<u64>,
    pub recompute: bool,
    pub marks: Marks,
}

impl Sheet {
    pub fn inclusive(modules: &[ModuleRow]) -> Self {
        Self::new(modules.iter().map(Figures::of).collect())
    }

    /// Each module's figures less those of the modules below it that were measured.
    pub fn own(&self, tree: &Tree) -> Self {
        // Going up from the leaves, each entry holds the sum below a module until its turn comes.
        let mut own = vec![Figures::default(); tree.nodes.len()];
        for (index, node) in tree.nodes.iter().enumerate().rev() {
            let (whole, below) = (self.modules[index], own[index]);
            own[index] = whole.less(below);
            own[index].peak = whole.peak.filter(|_| node.children.is_empty());
            if let Some(parent) = node.parent {
                own[parent].add(whole.or(below));
            }
        }
        Self::new(own)
    }

    fn new(modules: Vec<Figures>) -> Self {
        let mut most = Extremes::default();
        for figures in &modules {
            let (flops, time) =
                (figures.flops.unwrap_or_default(), figures.time_ns.unwrap_or_default());
            most.flops = most.flops.max(flops.forward).max(flops.backward);
            most.pass_ns = most.pass_ns.max(time.forward).max(time.backward);
            most.total_ns = most.total_ns.max(time.total());
            most.activations = most.activations.max(figures.activations);
            most.marks = most.marks.or(figures.marks);
            most.recompute |= flops.recompute > 0 || time.recompute > 0;
        }
        Self { modules, most }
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
    /// Self figures keep these, since a mark may be due to the module itself.
    pub marks: Marks,
}

impl Figures {
    fn of(module: &ModuleRow) -> Self {
        Self {
            params: module.info.params,
            flops: module.flops,
            time_ns: module.time_ns,
            activations: module.memory.map(|memory| memory.activations),
            peak: module.memory.and_then(|memory| memory.peak),
            traffic: module.traffic,
            marks: Marks::of(module),
        }
    }

    pub fn total_ns(&self) -> Option<u64> {
        self.time_ns.as_ref().map(Passes::total)
    }

    pub fn total_flops(&self) -> Option<u64> {
        self.flops.as_ref().map(Passes::total)
    }

    /// Fills each group of figures that `self` lacks from `other`.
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

    /// Combines the figures group by group. A group that `self` lacks stays unknown.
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
            marks: self.marks,
            traffic: self.traffic.map(|ours| Traffic {
                bytes: with(ours.bytes, traffic.bytes),
                blocked_ns: with(ours.blocked_ns, traffic.blocked_ns),
            }),
        }
    }
}

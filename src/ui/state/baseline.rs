//! A marked snapshot, and how a module has changed since, by the rules of `dstop diff`.

use std::sync::Arc;

use super::tree::{Figures, Tree};
use crate::export::diff::{Change, noise};
use crate::profile::{Mean, ModuleRow, Snapshot};

pub struct Baseline {
    pub snapshot: Arc<Snapshot>,
    tree: Tree,
    /// Of each module's recent times.
    noise: Vec<Mean>,
}

/// Each is `None` unless it was measured both then and now.
pub struct Changes {
    pub time: Option<Change>,
    pub flops: Option<Change>,
    pub activations: Option<Change>,
}

impl Baseline {
    pub fn new(snapshot: Arc<Snapshot>) -> Self {
        let mut tree = Tree::new(&snapshot.modules);
        tree.measure(&snapshot);
        Self { noise: snapshot.modules.iter().map(noise).collect(), snapshot, tree }
    }

    /// Self time has no history of its own, so it is held against the noise of inclusive time.
    pub fn changes(&self, module: &ModuleRow, now: Figures, own: bool) -> Option<Changes> {
        let index = self.tree.find(&module.info.path)?;
        let marked = &self.snapshot.modules[index];
        let then = if own { self.tree.own[index] } else { Figures::of(marked) };
        let time = then.total_ns().zip(now.total_ns()).map(|(then, now)| {
            let before = Mean { mean: then, ..self.noise[index] };
            Change::measured(before, Mean { mean: now, ..noise(module) })
        });
        Some(Changes {
            time,
            flops: Change::exact(then.total_flops(), now.total_flops()),
            activations: Change::exact(then.activations, now.activations),
        })
    }
}

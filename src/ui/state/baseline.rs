//! A marked snapshot, and how a module has changed since, by the rules of `dstop diff`.

use std::sync::Arc;

use crate::export::diff::{Change, ModuleChange, noise};
use crate::profile::Mean;
use crate::ui::digest::Digest;

pub struct Baseline {
    marked: Arc<Digest>,
    /// For each module on screen, its index in the marked snapshot.
    places: Vec<Option<usize>>,
}

impl Baseline {
    pub fn new(marked: Arc<Digest>) -> Self {
        Self { places: (0..marked.tree.nodes.len()).map(Some).collect(), marked }
    }

    pub fn step(&self) -> u64 {
        self.marked.snapshot.step
    }

    /// Finds the modules of a tree that has changed its shape.
    pub fn follow(&mut self, digest: &Digest) {
        let paths = digest.snapshot.modules.iter().map(|module| &module.info.path);
        self.places = paths.map(|path| self.marked.tree.find(path)).collect();
    }

    /// A module's changes. Self time has no history, so it uses the noise of inclusive time.
    pub fn changes(&self, digest: &Digest, module: usize, own: bool) -> Option<ModuleChange> {
        let place = self.places[module]?;
        let (then, now) =
            (&self.marked.sheet(own).modules[place], &digest.sheet(own).modules[module]);
        let time = then.total_ns().zip(now.total_ns()).map(|(then, now)| {
            let before = Mean { mean: then, ..noise(&self.marked.snapshot.modules[place]) };
            Change::measured(before, Mean { mean: now, ..noise(&digest.snapshot.modules[module]) })
        });
        Some(ModuleChange {
            time,
            flops: Change::exact(then.total_flops(), now.total_flops()),
            activations: Change::exact(then.activations, now.activations),
            marks: [then.marks, now.marks],
        })
    }
}

//! The `memory` hook: which module made each block that a forward pass allocates.

use std::collections::HashMap;

use super::segments::Attribution;
use crate::engine::ffi::memory;
use crate::engine::nn::Tree;
use crate::protocol::{Memory, Pass};

/// The forward pass's live bytes, at the start and at the peak of one module's segment.
struct Interval {
    module: Option<usize>,
    start: u64,
    most: u64,
}

#[derive(Default)]
pub struct Allocations {
    wanted: bool,
    /// Whether a forward pass is being recorded.
    pub is_open: bool,
    entries: Vec<(usize, i64)>,
    /// The live blocks by address, each with its size and the module that allocated it.
    blocks: HashMap<usize, (u64, Option<usize>)>,
    level: u64,
    intervals: Vec<Interval>,
    /// The total bytes held by the step's largest micro-batch so far.
    largest: Option<u64>,
    /// The figures of that largest micro-batch, by node.
    pub figures: Vec<Memory>,
}

impl Allocations {
    pub fn begin_step(&mut self, wanted: bool) {
        (self.wanted, self.largest) = (wanted, None);
    }

    pub fn open(&mut self) {
        self.is_open = self.wanted;
        memory::set_journal(self.wanted);
    }

    /// Charges the allocations and frees since the last call to `attribution`.
    pub fn absorb(&mut self, attribution: Attribution) {
        if !self.is_open {
            return;
        }
        memory::drain_journal(&mut self.entries);
        let forward = attribution.pass() == Some(Pass::Forward);
        let mut interval =
            Interval { module: attribution.module, start: self.level, most: self.level };
        for (address, size) in self.entries.drain(..) {
            if size < 0 {
                self.level -= self.blocks.remove(&address).map_or(0, |block| block.0);
            } else if forward {
                self.blocks.insert(address, (size as u64, attribution.module));
                self.level += size as u64;
                interval.most = interval.most.max(self.level);
            }
        }
        if forward {
            self.intervals.push(interval);
        }
    }

    pub fn close(&mut self, attribution: Attribution, tree: &Tree) {
        self.absorb(attribution);
        self.is_open = false;
        memory::set_journal(false);
        if self.largest < Some(self.level) {
            self.largest = Some(self.level);
            self.figures = self.fold(tree);
        }
        self.blocks.clear();
        self.intervals.clear();
        self.level = 0;
    }

    fn fold(&self, tree: &Tree) -> Vec<Memory> {
        let mut figures = vec![Memory { activations: 0, peak: Some(0) }; tree.nodes.len()];
        let lineage =
            |module: Option<usize>| module.into_iter().flat_map(|node| tree.lineage(node));
        for &(size, maker) in self.blocks.values() {
            lineage(maker).for_each(|node| figures[node].activations += size);
        }
        // For each node: the interval that would continue its call, and the level at its entry.
        let mut calls = vec![(usize::MAX, 0); tree.nodes.len()];
        for (index, interval) in self.intervals.iter().enumerate() {
            for node in lineage(interval.module) {
                let entry = if calls[node].0 == index { calls[node].1 } else { interval.start };
                calls[node] = (index + 1, entry);
                figures[node].peak =
                    figures[node].peak.max(Some(interval.most.saturating_sub(entry)));
            }
        }
        figures
    }
}

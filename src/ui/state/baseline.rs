//! A marked snapshot, and how a module has changed since.

use std::sync::Arc;

use super::tree::{Figures, Tree};
use crate::profile::{ModuleRow, Snapshot};

pub struct Baseline {
    pub snapshot: Arc<Snapshot>,
    tree: Tree,
}

/// Each is `None` unless it was measured both then and now.
pub struct Change {
    pub time: Option<Shift>,
    pub flops: Option<Shift>,
    pub activations: Option<Shift>,
}

#[derive(Clone, Copy)]
pub struct Shift {
    pub before: f64,
    pub difference: f64,
    pub within_noise: bool,
}

impl Baseline {
    pub fn new(snapshot: Arc<Snapshot>) -> Self {
        let mut tree = Tree::new(&snapshot.modules);
        tree.measure(&snapshot);
        Self { snapshot, tree }
    }

    pub fn change(&self, module: &ModuleRow, now: Figures, own: bool) -> Option<Change> {
        let index = self.tree.find(&module.info.path)?;
        let marked = &self.snapshot.modules[index];
        let then = if own { self.tree.own[index] } else { Figures::of(marked) };
        let shift = |then: Option<u64>, now: Option<u64>, noise: f64| {
            let (before, difference) = (then? as f64, now? as f64 - then? as f64);
            Some(Shift { before, difference, within_noise: difference.abs() <= noise })
        };
        let noise =
            2.0 * (variance(&marked.recent_time_ns) + variance(&module.recent_time_ns)).sqrt();
        Some(Change {
            time: shift(then.total_ns(), now.total_ns(), noise),
            flops: shift(then.total_flops(), now.total_flops(), 0.0),
            activations: shift(then.activations, now.activations, 0.0),
        })
    }
}

/// Of the mean.
fn variance(values: &[u64]) -> f64 {
    let count = values.len().max(2) as f64;
    let mean = values.iter().map(|&value| value as f64).sum::<f64>() / values.len().max(1) as f64;
    values.iter().map(|&value| (value as f64 - mean).powi(2)).sum::<f64>() / (count - 1.0) / count
}

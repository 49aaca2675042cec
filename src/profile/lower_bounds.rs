//! Marks the totals that an uncounted operation is missing from.

use std::collections::HashSet;
use std::iter::once;

use super::tree::ancestors;
use super::{ModuleRow, Snapshot};

/// Marks each module that has an uncounted operation, and all above it.
pub fn mark(rows: &mut [ModuleRow]) {
    let uncounted = rows.iter().filter(|row| row.ops.iter().any(|op| op.flops.is_none()));
    let infos: Vec<_> = uncounted.map(|row| row.info.clone()).collect();
    let paths = infos.iter().flat_map(|info| once(&*info.path).chain(ancestors(&info.path)));
    let paths: HashSet<_> = paths.collect();
    rows.iter_mut().for_each(|row| row.lower_bound |= paths.contains(&*row.info.path));
}

impl Snapshot {
    /// For a snapshot from a dstop that listed uncounted operations, but marked no totals.
    pub fn mark_lower_bounds(&mut self) {
        mark(&mut self.modules);
        self.modules.iter_mut().for_each(|row| row.lower_bound &= row.flops.is_some());
        let is_marked = self.modules.iter().any(|row| row.info.path.is_empty() && row.lower_bound);
        self.rates.lower_bound |= is_marked && self.rates.flops_per_s.is_some();
    }
}

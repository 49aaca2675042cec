//! The operations of a module and of all below it, added up by name and pass.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Digest;
use crate::protocol::Op;

/// A branch with fewer modules than this is added up on demand, not ahead of time.
const LARGE_BRANCH: usize = 256;

/// The sums of large branches, by the module at their top.
pub type Sums = HashMap<usize, Vec<Op>>;

impl Digest {
    /// A module's operations: uncounted ones first, as no total has them, and then the slowest.
    pub fn operations(&self, module: usize, own: bool) -> Vec<Op> {
        let mut sums = Vec::new();
        if own {
            add(&mut sums, &self.snapshot.modules[module].ops);
        } else {
            sums = self.sum_branch(module);
        }
        sums.sort_by_key(|op| (op.flops.is_some(), Reverse((op.time_ns, op.flops))));
        sums
    }

    pub(super) fn sum_large_branches(&mut self) {
        let mut sizes = vec![1; self.tree.nodes.len()];
        for module in (0..sizes.len()).rev() {
            if sizes[module] >= LARGE_BRANCH {
                self.branches.insert(module, self.sum_branch(module));
            }
            if let Some(parent) = self.tree.nodes[module].parent {
                sizes[parent] += sizes[module];
            }
        }
    }

    fn sum_branch(&self, top: usize) -> Vec<Op> {
        let (mut sums, mut pending) = (Vec::new(), vec![top]);
        while let Some(module) = pending.pop() {
            match self.branches.get(&module) {
                Some(branch) => add(&mut sums, branch),
                None => {
                    add(&mut sums, &self.snapshot.modules[module].ops);
                    pending.extend(self.tree.nodes[module].children.iter().rev());
                }
            }
        }
        sums
    }
}

fn add(sums: &mut Vec<Op>, ops: &[Op]) {
    let both = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
    for op in ops {
        match sums.iter_mut().find(|sum| sum.pass == op.pass && sum.name == op.name) {
            Some(sum) => {
                sum.calls = sum.calls.saturating_add(op.calls);
                (sum.flops, sum.time_ns) =
                    (both(sum.flops, op.flops), both(sum.time_ns, op.time_ns));
            }
            None => sums.push(op.clone()),
        }
    }
}

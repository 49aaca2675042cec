//! The operations of a module and of all below it, added up by name and pass.

use std::collections::HashMap;

use super::Tree;
use crate::profile::ModuleRow;
use crate::protocol::Op;

/// A branch with fewer modules than this is added up on demand, not ahead of time.
const LARGE_BRANCH: usize = 256;

/// The sums of large branches, by the module at their top.
#[derive(Default)]
pub struct Branches(HashMap<usize, Vec<Op>>);

impl Branches {
    pub fn new(modules: &[ModuleRow], tree: &Tree) -> Self {
        let (mut branches, mut sizes) = (Self::default(), vec![1; modules.len()]);
        for module in (0..sizes.len()).rev() {
            if sizes[module] >= LARGE_BRANCH {
                branches.0.insert(module, branches.sum(module, modules, tree));
            }
            if let Some(parent) = tree.nodes[module].parent {
                sizes[parent] += sizes[module];
            }
        }
        branches
    }

    pub fn sum(&self, top: usize, modules: &[ModuleRow], tree: &Tree) -> Vec<Op> {
        let (mut sums, mut pending) = (Vec::new(), vec![top]);
        while let Some(module) = pending.pop() {
            match self.0.get(&module) {
                Some(branch) => Op::add_all(&mut sums, branch),
                None => {
                    Op::add_all(&mut sums, &modules[module].ops);
                    pending.extend(tree.nodes[module].children.iter().rev());
                }
            }
        }
        sums
    }
}

//! A rank's module tree, and the one tree that those of all ranks make together.

use std::collections::HashMap;
use std::sync::Arc;

use crate::protocol::ModuleInfo;

#[derive(Default)]
pub struct Tree {
    pub modules: Vec<ModuleInfo>,
    by_path: HashMap<String, u32>,
}

impl Tree {
    pub fn new(modules: Vec<ModuleInfo>) -> Self {
        let by_path = modules.iter().map(|module| module.path.clone()).zip(0..).collect();
        Self { modules, by_path }
    }

    /// The engine's ranks all send the same tree, so they hold one copy between them.
    pub fn shared(newest: &mut Arc<Self>, modules: &[ModuleInfo]) -> Arc<Self> {
        if newest.modules != modules {
            *newest = Arc::new(Self::new(modules.to_vec()));
        }
        newest.clone()
    }

    pub fn find(&self, path: &str) -> Option<u32> {
        self.by_path.get(path).copied()
    }
}

/// The paths above this one, nearest first and the root last.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    let dotted = path.rmatch_indices('.').map(|(end, _)| &path[..end]);
    dotted.chain((!path.is_empty()).then_some(""))
}

/// The union of several trees, by path.
#[derive(Default)]
pub struct Union<'a> {
    pub modules: Vec<ModuleInfo>,
    by_path: HashMap<&'a str, usize>,
    /// Whether modules were added after the first tree, and so may stand out of order.
    grafted: bool,
}

impl<'a> Union<'a> {
    /// Returns the place in the union of each of the tree's modules.
    pub fn add(&mut self, tree: &'a Tree) -> Vec<usize> {
        let known = self.modules.len();
        tree.modules.iter().map(|module| self.place(module, known)).collect()
    }

    fn place(&mut self, module: &'a ModuleInfo, known: usize) -> usize {
        if let Some(&index) = self.by_path.get(module.path.as_str()) {
            let stages = &mut self.modules[index].stages;
            if *stages != module.stages {
                stages.extend(&module.stages);
                stages.sort_unstable();
                stages.dedup();
            }
            return index;
        }
        if known > 0 {
            self.graft(module, known);
        }
        self.by_path.insert(&module.path, self.modules.len());
        self.modules.push(module.clone());
        self.modules.len() - 1
    }

    /// A branch that earlier ranks lack adds its parameters to everything above it.
    fn graft(&mut self, branch: &ModuleInfo, known: usize) {
        self.grafted = true;
        let above = ancestors(&branch.path).filter_map(|path| self.by_path.get(path).copied());
        for index in above.take_while(|&index| index < known) {
            let module = &mut self.modules[index];
            module.params = module.params.saturating_add(branch.params);
            module.trainable = module.trainable.saturating_add(branch.trainable);
        }
    }

    /// A key for each module that sorts it after its parent and before its parent's next sibling;
    /// `None` if they are in that order already.
    pub fn sort_keys(&self) -> Option<Vec<Vec<usize>>> {
        let key = |(index, module): (usize, &ModuleInfo)| {
            let above = ancestors(&module.path).filter_map(|path| self.by_path.get(path).copied());
            let mut key: Vec<_> = std::iter::once(index).chain(above).collect();
            key.reverse();
            key
        };
        self.grafted.then(|| self.modules.iter().enumerate().map(key).collect())
    }
}

//! A rank's module tree.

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

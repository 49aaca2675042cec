//! One module tree from the trees of all ranks.

use std::collections::{BTreeMap, HashMap};

use super::tree::{Tree, ancestors};
use crate::protocol::ModuleInfo;

/// The modules of all the trees, parents first and one for each path.
///
/// The engine's ranks each send the whole model. In a Python pipeline each sends its own stage, so
/// a path that several stages have holds the parameters of them all.
pub fn union(trees: &[&Tree]) -> Vec<ModuleInfo> {
    let mut stages = BTreeMap::<_, Union>::new();
    for tree in trees {
        let stage = tree.modules.first().and_then(|root| root.stages.first()).unwrap_or(&0);
        stages.entry(stage).or_default().add_peer(tree);
    }
    let mut stages = stages.into_values();
    let mut whole = stages.next().unwrap_or_default();
    stages.for_each(|stage| whole.add_stage(stage));
    // The modules of one tree are in order, but those that another tree adds come last.
    if trees.iter().any(|tree| (1..whole.modules.len()).contains(&tree.modules.len())) {
        let keys: Vec<_> = (0..whole.modules.len()).map(|index| whole.sort_key(index)).collect();
        let mut keyed: Vec<_> = keys.into_iter().zip(whole.modules).collect();
        keyed.sort_by(|a, b| a.0.cmp(&b.0));
        return keyed.into_iter().map(|(_, module)| module).collect();
    }
    whole.modules
}

#[derive(Default)]
struct Union<'a> {
    modules: Vec<ModuleInfo>,
    paths: Vec<&'a str>,
    by_path: HashMap<&'a str, usize>,
}

impl<'a> Union<'a> {
    /// Adds the tree of a rank that holds the same layers, which count once.
    fn add_peer(&mut self, tree: &'a Tree) {
        let known = self.modules.len();
        for module in &tree.modules {
            if let Some(&index) = self.by_path.get(&*module.path) {
                add_stages(&mut self.modules[index], module);
                continue;
            }
            // A branch that earlier ranks lack adds its parameters to everything above it.
            let above = ancestors(&module.path).filter(|_| known > 0);
            let above = above.filter_map(|path| self.by_path.get(path).copied());
            for index in above.take_while(|&index| index < known) {
                add_parameters(&mut self.modules[index], module);
            }
            self.push(&module.path, module.clone());
        }
    }

    fn add_stage(&mut self, stage: Self) {
        for (path, module) in stage.paths.into_iter().zip(stage.modules) {
            let Some(&index) = self.by_path.get(path) else {
                self.push(path, module);
                continue;
            };
            let sum = &mut self.modules[index];
            // A stage often keeps an empty stand-in for a layer of another stage.
            if sum.params == 0 && module.params > 0 {
                sum.type_name.clone_from(&module.type_name);
            }
            sum.tied |= module.tied;
            sum.shared |= module.shared;
            sum.compiled |= module.compiled;
            add_parameters(sum, &module);
            add_stages(sum, &module);
        }
    }

    fn push(&mut self, path: &'a str, module: ModuleInfo) {
        self.by_path.insert(path, self.modules.len());
        self.paths.push(path);
        self.modules.push(module);
    }

    /// A key that sorts a module after its parent and before its parent's next sibling.
    fn sort_key(&self, index: usize) -> Vec<usize> {
        let above = ancestors(self.paths[index]).filter_map(|path| self.by_path.get(path));
        let mut key: Vec<_> = std::iter::once(index).chain(above.copied()).collect();
        key.reverse();
        key
    }
}

fn add_parameters(sum: &mut ModuleInfo, module: &ModuleInfo) {
    sum.params = sum.params.saturating_add(module.params);
    sum.trainable = sum.trainable.saturating_add(module.trainable);
}

fn add_stages(sum: &mut ModuleInfo, module: &ModuleInfo) {
    if sum.stages != module.stages {
        sum.stages.extend(&module.stages);
        sum.stages.sort_unstable();
        sum.stages.dedup();
    }
}

//! The shape of a snapshot's module list.

use std::collections::HashMap;

use crate::profile::ModuleRow;

#[derive(Default)]
pub struct Node {
    /// The parent's index, which is always earlier in the list.
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub depth: usize,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub roots: Vec<usize>,
    by_path: HashMap<String, usize>,
}

impl Tree {
    pub fn new(modules: &[ModuleRow]) -> Self {
        let mut tree = Self::default();
        for (index, module) in modules.iter().enumerate() {
            let path = &module.info.path;
            let above = path.rmatch_indices('.').map(|(end, _)| &path[..end]).chain([""]);
            let parent = above.filter(|above| above != path).find_map(|above| tree.find(above));
            let depth = parent.map_or(0, |parent| tree.nodes[parent].depth + 1);
            parent.map_or(&mut tree.roots, |parent| &mut tree.nodes[parent].children).push(index);
            tree.nodes.push(Node { parent, children: Vec::new(), depth });
            tree.by_path.insert(path.clone(), index);
        }
        tree
    }

    pub fn find(&self, path: &str) -> Option<usize> {
        self.by_path.get(path).copied()
    }

    /// The module, then its parent, and so on up.
    pub fn lineage(&self, module: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(module), |&module| self.nodes[module].parent)
    }
}

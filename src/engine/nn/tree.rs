//! A module and all below it, flattened: one node for each path, one parameter for each weight.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use super::module::Parts;
use super::{Init, Module};
use crate::error::Failure;
use crate::pattern;

/// Nodes are in preorder, so the root is 0 and a subtree is a range.
#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub parameters: Vec<Parameter>,
}

pub struct Node {
    pub path: String,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    /// The ids of the module's own parameters, in the order of their declaration.
    pub parameters: Vec<usize>,
    /// Whether the same instance also sits under another path.
    pub shared: bool,
    /// Whether one of the module's own parameters also belongs to another instance.
    pub tied: bool,
    end: usize,
    pub(super) module: Rc<Parts>,
}

impl Node {
    pub fn type_name(&self) -> &str {
        &self.module.type_name
    }

    pub fn has_forward(&self) -> bool {
        self.module.forward.is_some()
    }
}

pub struct Parameter {
    /// The parameter's names: several if it is tied or its module is shared. Files use the first.
    pub names: Vec<String>,
    /// The node behind each name.
    pub nodes: Vec<usize>,
    pub shape: Vec<i64>,
    pub init: Init,
}

impl Parameter {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
    }
}

impl Tree {
    pub fn new(root: &Module) -> Result<Self, Failure> {
        let mut tree = Self::default();
        tree.add(root, String::new(), None, &mut HashMap::new())?;
        let mut paths_of = HashMap::<_, usize>::new();
        for node in &tree.nodes {
            *paths_of.entry(Rc::as_ptr(&node.module)).or_default() += 1;
        }
        for node in &mut tree.nodes {
            let paths = paths_of[&Rc::as_ptr(&node.module)];
            node.shared = paths > 1;
            node.tied = node.parameters.iter().any(|&id| tree.parameters[id].nodes.len() > paths);
        }
        Ok(tree)
    }

    fn add(
        &mut self,
        module: &Module,
        path: String,
        parent: Option<usize>,
        known: &mut HashMap<*const (Vec<i64>, Init), usize>,
    ) -> Result<usize, Failure> {
        check_names(&module.0)?;
        let id = self.nodes.len();
        let below =
            |name: &str| if path.is_empty() { name.into() } else { format!("{path}.{name}") };
        let mut parameters = Vec::new();
        for (name, param) in &module.0.params {
            let (shape, init) = (*param.0).clone();
            if shape.iter().any(|&size| size < 0) {
                let name = below(name);
                return Err(Failure::usage(format!(
                    "`{name}` has the shape {shape:?}; no size may be negative"
                )));
            }
            let index = *known.entry(Rc::as_ptr(&param.0)).or_insert_with(|| {
                self.parameters.push(Parameter {
                    names: Vec::new(),
                    nodes: Vec::new(),
                    shape,
                    init,
                });
                self.parameters.len() - 1
            });
            self.parameters[index].names.push(below(name));
            self.parameters[index].nodes.push(id);
            parameters.push(index);
        }
        self.nodes.push(Node {
            path: path.clone(),
            parent,
            children: Vec::new(),
            parameters,
            shared: false,
            tied: false,
            end: id,
            module: module.0.clone(),
        });
        for (name, child) in &module.0.children {
            let child = self.add(child, below(name), Some(id), known)?;
            self.nodes[id].children.push(child);
        }
        self.nodes[id].end = self.nodes.len();
        Ok(id)
    }

    pub fn subtree(&self, node: usize) -> Range<usize> {
        node..self.nodes[node].end
    }

    /// The node, then its parent, and so on up to the root.
    pub fn lineage(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    pub fn parameters_below(&self, node: usize) -> BTreeSet<usize> {
        self.nodes[self.subtree(node)].iter().flat_map(|node| &node.parameters).copied().collect()
    }

    /// Follows a dotted path down from a node.
    pub fn find(&self, from: usize, path: &str) -> Option<usize> {
        path.split('.').filter(|name| !name.is_empty()).try_fold(from, |node, name| {
            let node = &self.nodes[node];
            let place = node.module.children.iter().position(|child| child.0 == name)?;
            Some(node.children[place])
        })
    }

    pub fn select_modules(&self, pattern: &str) -> Result<Vec<usize>, Failure> {
        pattern::select(pattern, "module", self.nodes.iter().map(|node| node.path.as_str()))
    }

    /// A tied weight is selected by any of its names.
    pub fn select_parameters(&self, pattern: &str) -> Result<Vec<usize>, Failure> {
        let names: Vec<_> = (self.parameters.iter().enumerate())
            .flat_map(|(id, parameter)| parameter.names.iter().map(move |name| (id, name.as_str())))
            .collect();
        let found = pattern::select(pattern, "parameter", names.iter().map(|name| name.1))?;
        let mut ids: Vec<_> = found.into_iter().map(|index| names[index].0).collect();
        ids.dedup();
        Ok(ids)
    }
}

fn check_names(module: &Parts) -> Result<(), Failure> {
    let params = module.params.iter().map(|param| &param.0);
    let mut seen = HashSet::new();
    for name in params.chain(module.children.iter().map(|child| &child.0)) {
        if name.is_empty() || name.contains(['.', '*']) || !seen.insert(name) {
            return Err(Failure::usage(format!(
                "{} cannot have a part named `{name}`: give each a name of its own, without `.` or `*`",
                module.type_name
            )));
        }
    }
    Ok(())
}

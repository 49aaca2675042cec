//! The structure of a model: one node for each path, one parameter for each weight.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::error::Failure;
use crate::pattern;

/// Nodes are in preorder, so the root is 0 and a subtree is a range.
#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub parameters: Vec<Parameter>,
}

#[derive(Default)]
pub struct Node {
    pub path: String,
    pub type_name: String,
    pub has_forward: bool,
    pub parent: Option<usize>,
    /// The name and the id of each child.
    pub children: Vec<(String, usize)>,
    /// The ids of the module's own parameters, in the order of their declaration.
    pub parameters: Vec<usize>,
    /// The name and the id of each of its parameters and buffers.
    pub names: Vec<(String, usize)>,
    /// Whether the same instance also sits under another path.
    pub shared: bool,
    /// Whether one of the module's own parameters also belongs to another instance.
    pub tied: bool,
    pub(super) end: usize,
}

/// A parameter's first values. They follow from the seed and its name, whatever the layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    Constant(f64),
    /// With mean 0 and this standard deviation.
    Normal(f64),
    /// Between this bound and its negative.
    Uniform(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Weight,
    /// A factor of a LoRA adapter.
    Adapter,
    /// A weight of a model that has an adapter. It never changes.
    Base,
    /// State that the module changes itself. It gets no gradient, and is never sharded.
    Buffer,
}

/// A tensor of the model's state: a weight or a buffer.
pub struct Parameter {
    /// The parameter's names: several if it is tied or its module is shared. Files use the first.
    pub names: Vec<String>,
    /// The node behind each name.
    pub nodes: Vec<usize>,
    pub shape: Vec<i64>,
    pub init: Init,
    pub role: Role,
}

impl Parameter {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
    }
}

impl Role {
    pub fn may_train(self) -> bool {
        matches!(self, Self::Weight | Self::Adapter)
    }

    /// Checkpoints leave out an adapter's base if it can be read again from the model's files.
    pub fn is_saved(self, has_base_files: bool) -> bool {
        !has_base_files || self != Self::Base
    }
}

impl Tree {
    /// The id of a module's own parameter or buffer.
    pub fn own(&self, node: usize, name: &str) -> Option<usize> {
        self.nodes[node].names.iter().find(|own| own.0 == name).map(|own| own.1)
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
            Some(self.nodes[node].children.iter().find(|child| child.0 == name)?.1)
        })
    }

    pub fn select_modules(&self, pattern: &str) -> Result<Vec<usize>, Failure> {
        pattern::select(pattern, "module", self.nodes.iter().map(|node| node.path.as_str()))
    }

    /// A tied weight is selected by any of its names.
    pub fn select_parameters(&self, pattern: &str) -> Result<Vec<usize>, Failure> {
        let names: Vec<_> = (self.parameters.iter().enumerate())
            .filter(|(_, parameter)| parameter.role != Role::Buffer)
            .flat_map(|(id, parameter)| parameter.names.iter().map(move |name| (id, name.as_str())))
            .collect();
        let found = pattern::select(pattern, "parameter", names.iter().map(|name| name.1))?;
        let mut ids: Vec<_> = found.into_iter().map(|index| names[index].0).collect();
        ids.dedup();
        Ok(ids)
    }
}

//! Modules and their parameters.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use tch::Tensor;

use super::call::{Call, Forward};
use super::tree::{Init, Node, Parameter, Tree};
use crate::error::Failure;

/// A weight. A clone is the same weight: give it to two modules to tie them.
#[derive(Clone)]
pub struct Param(Rc<(Vec<i64>, Init)>);

impl Param {
    pub fn new(shape: &[i64], init: Init) -> Self {
        Self(Rc::new((shape.to_vec(), init)))
    }
}

/// A node of the module tree. A clone is the same instance: put it under two parents to share it.
///
/// A module with no forward function calls its children in order. Pipeline stages are cut, and
/// ZeRO-3 gathers, between the outermost modules that have one.
#[derive(Clone)]
pub struct Module(Rc<Parts>);

#[derive(Clone, Default)]
struct Parts {
    type_name: String,
    params: Vec<(String, Param)>,
    children: Vec<(String, Module)>,
    forward: Option<Forward>,
}

impl Module {
    pub fn new(type_name: impl Into<String>) -> Self {
        Self(Rc::new(Parts { type_name: type_name.into(), ..Parts::default() }))
    }

    #[must_use]
    pub fn param(mut self, name: impl ToString, param: Param) -> Self {
        Rc::make_mut(&mut self.0).params.push((name.to_string(), param));
        self
    }

    #[must_use]
    pub fn child(mut self, name: impl ToString, child: Module) -> Self {
        Rc::make_mut(&mut self.0).children.push((name.to_string(), child));
        self
    }

    /// Sets the forward function of a module that takes one tensor and gives one.
    #[must_use]
    pub fn forward(self, forward: impl Fn(&Call, &Tensor) -> Tensor + 'static) -> Self {
        self.forward_many(move |call, inputs| match inputs {
            [input] => vec![forward(call, input)],
            _ => panic!("it takes one tensor and was given {}; use `forward_many`", inputs.len()),
        })
    }

    /// Sets the forward function. It may run twice for a micro-batch, so it should keep no state.
    #[must_use]
    pub fn forward_many(
        mut self,
        forward: impl Fn(&Call, &[Tensor]) -> Vec<Tensor> + 'static,
    ) -> Self {
        Rc::make_mut(&mut self.0).forward = Some(Rc::new(forward));
        self
    }

    /// The tree of this module and all below it, and each node's forward function.
    pub(crate) fn flatten(&self) -> Result<(Tree, Vec<Option<Forward>>), Failure> {
        let (mut tree, mut instances) = (Tree::default(), Vec::new());
        self.add_to(&mut tree, String::new(), &mut instances, &mut HashMap::new())?;
        let mut paths_of = HashMap::<_, usize>::new();
        instances.iter().for_each(|parts| *paths_of.entry(Rc::as_ptr(parts)).or_default() += 1);
        for (node, parts) in tree.nodes.iter_mut().zip(&instances) {
            let paths = paths_of[&Rc::as_ptr(parts)];
            node.shared = paths > 1;
            node.tied = node.parameters.iter().any(|&id| tree.parameters[id].nodes.len() > paths);
        }
        Ok((tree, instances.iter().map(|parts| parts.forward.clone()).collect()))
    }

    fn add_to(
        &self,
        tree: &mut Tree,
        path: String,
        instances: &mut Vec<Rc<Parts>>,
        parameter_ids: &mut HashMap<*const (Vec<i64>, Init), usize>,
    ) -> Result<usize, Failure> {
        let Parts { type_name, params, children, forward } = &*self.0;
        let mut names = params.iter().map(|it| &it.0).chain(children.iter().map(|it| &it.0));
        let mut seen = HashSet::new();
        if let Some(name) =
            names.find(|it| it.is_empty() || it.contains(['.', '*']) || !seen.insert(*it))
        {
            return Err(Failure::usage(format!(
                "{type_name} cannot have a part named `{name}`: give each a name of its own, without `.` or `*`"
            )));
        }
        let below =
            |name| if path.is_empty() { String::from(name) } else { format!("{path}.{name}") };
        let (id, type_name, has_forward) = (tree.nodes.len(), type_name.clone(), forward.is_some());
        tree.nodes.push(Node { path: path.clone(), type_name, has_forward, ..Node::default() });
        instances.push(self.0.clone());
        for (name, param) in params {
            let (shape, init) = (*param.0).clone();
            if shape.iter().any(|&size| size < 0) {
                let problem = format!("has the shape {shape:?}; no size may be negative");
                return Err(Failure::usage(format!("`{}` {problem}", below(name))));
            }
            let index = *parameter_ids.entry(Rc::as_ptr(&param.0)).or_insert_with(|| {
                tree.parameters.push(Parameter { names: vec![], nodes: vec![], shape, init });
                tree.parameters.len() - 1
            });
            tree.parameters[index].names.push(below(name));
            tree.parameters[index].nodes.push(id);
            tree.nodes[id].parameters.push(index);
            tree.nodes[id].parameter_names.push(name.clone());
        }
        for (name, child) in children {
            let child = child.add_to(tree, below(name), instances, parameter_ids)?;
            tree.nodes[child].parent = Some(id);
            tree.nodes[id].children.push((name.clone(), child));
        }
        tree.nodes[id].end = tree.nodes.len();
        Ok(id)
    }
}

//! Modules and their parameters.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use tch::Tensor;

use super::call::{Call, Forward};
use super::ops::{Ops, Value};
use super::tree::{Init, Node, Parameter, Role, Tree};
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
    params: Vec<(String, Param, Role)>,
    children: Vec<(String, Module)>,
    forward: Option<Forward>,
}

impl Module {
    pub fn new(type_name: impl Into<String>) -> Self {
        Self(Rc::new(Parts { type_name: type_name.into(), ..Parts::default() }))
    }

    #[must_use]
    pub fn param(self, name: impl ToString, param: Param) -> Self {
        self.with(name, param, Role::Weight)
    }

    /// Adds state that is saved and exported, but not trained, such as a running mean.
    #[must_use]
    pub fn buffer(self, name: impl ToString, buffer: Param) -> Self {
        self.with(name, buffer, Role::Buffer)
    }

    pub(crate) fn with(mut self, name: impl ToString, param: Param, role: Role) -> Self {
        Rc::make_mut(&mut self.0).params.push((name.to_string(), param, role));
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

    /// Sets the forward function. It may run twice for a micro-batch, so it should keep no state
    /// outside its buffers.
    #[must_use]
    pub fn forward_many(
        mut self,
        forward: impl Fn(&Call, &[Tensor]) -> Vec<Tensor> + 'static,
    ) -> Self {
        Rc::make_mut(&mut self.0).forward = Some(Forward::Tensors(Rc::new(forward)));
        self
    }

    /// Sets the forward function of a built-in module that takes one tensor and gives one.
    pub(crate) fn define(self, forward: impl Fn(&dyn Ops, &Value) -> Value + 'static) -> Self {
        self.define_many(move |ops, inputs| vec![forward(ops, &inputs[0])])
    }

    pub(crate) fn define_many(
        mut self,
        forward: impl Fn(&dyn Ops, &[Value]) -> Vec<Value> + 'static,
    ) -> Self {
        Rc::make_mut(&mut self.0).forward = Some(Forward::Ops(Rc::new(forward)));
        self
    }

    /// Replaces the module at a dotted path, which must exist.
    pub(crate) fn replace(&mut self, path: &str, change: impl FnOnce(Self) -> Self) {
        let (name, rest) = path.split_once('.').unwrap_or((path, ""));
        let mut children = Rc::make_mut(&mut self.0).children.iter_mut();
        let (_, child) = children.find(|child| child.0 == name).expect("the path exists");
        match rest {
            "" => *child = change(child.clone()),
            _ => child.replace(rest, change),
        }
    }

    /// The tree of this module and all below it, and each node's forward function.
    pub(crate) fn flatten(&self) -> Result<(Tree, Vec<Option<Forward>>), Failure> {
        let (mut tree, mut instances) = (Tree::default(), Vec::new());
        self.add_to(&mut tree, String::new(), &mut instances, &mut HashMap::new())?;
        if tree.parameters.iter().any(|it| it.role == Role::Adapter) {
            let others = tree.parameters.iter_mut().filter(|it| it.role == Role::Weight);
            others.for_each(|parameter| parameter.role = Role::Base);
        }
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
        for &(ref name, ref param, role) in params {
            let (shape, init) = (*param.0).clone();
            if shape.iter().any(|&size| size < 0) {
                let problem = format!("has the shape {shape:?}; no size may be negative");
                return Err(Failure::usage(format!("`{}` {problem}", below(name))));
            }
            let index = *parameter_ids.entry(Rc::as_ptr(&param.0)).or_insert_with(|| {
                tree.parameters.push(Parameter { names: vec![], nodes: vec![], shape, init, role });
                tree.parameters.len() - 1
            });
            tree.parameters[index].names.push(below(name));
            tree.parameters[index].nodes.push(id);
            tree.nodes[id].parameters.extend((role != Role::Buffer).then_some(index));
            tree.nodes[id].names.push((name.clone(), index));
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

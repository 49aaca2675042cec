//! What a forward function sees of the run.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tch::Tensor;

use super::Tree;
use super::ops::{Definition, Value};

/// A module's forward function: a program's own, or a built-in one that can also be dry-run.
#[derive(Clone)]
pub enum Forward {
    Tensors(TensorFunction),
    Ops(Definition),
}

type TensorFunction = Rc<dyn Fn(&Call, &[Tensor]) -> Vec<Tensor>>;

/// An observer that is told of every module call.
pub trait Watcher {
    fn enter(&self, node: usize, inputs: &[Tensor]);
    fn exit(&self, node: usize, outputs: &[Tensor]);
}

pub trait Weights {
    /// The parameter's tensor; `None` unless the whole weight is in this rank's memory.
    fn resident(&self, parameter: usize) -> Option<&Tensor>;
}

/// The keys and values of the tokens so far, while generating.
#[derive(Default)]
pub struct Cache {
    pub tokens: i64,
    by_node: RefCell<HashMap<usize, (Tensor, Tensor)>>,
}

#[derive(Clone, Copy)]
pub enum Mode<'a> {
    Training,
    /// The second forward pass of a layer, under `model.recompute`.
    Recomputing,
    Validating,
    Generating(&'a Cache),
}

/// What a pass is for, and what its modules need to know of the micro-batch.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub mode: Mode<'a>,
    pub labels: &'a [Tensor],
    /// The lengths of the sequences, if they are packed into one row.
    pub lengths: &'a [i64],
}

pub struct Run<'a> {
    pub tree: &'a Tree,
    pub forwards: &'a [Option<Forward>],
    pub weights: &'a dyn Weights,
    pub watcher: Option<&'a dyn Watcher>,
    pub pass: Pass<'a>,
}

impl Run<'_> {
    /// Runs a definition as the module `node`, whose watcher is not told.
    pub fn apply(&self, node: usize, definition: &Definition, inputs: &[Tensor]) -> Vec<Tensor> {
        let inputs: Vec<_> = inputs.iter().map(|it| Value::Real(it.shallow_clone())).collect();
        definition(&self.at(node), &inputs).into_iter().map(Value::into_real).collect()
    }

    fn at(&self, node: usize) -> Call<'_> {
        Call { run: self, node }
    }

    pub fn call(&self, id: usize, inputs: &[Tensor]) -> Vec<Tensor> {
        if let Some(watcher) = self.watcher {
            watcher.enter(id, inputs);
        }
        let outputs = match &self.forwards[id] {
            Some(Forward::Tensors(forward)) => forward(&self.at(id), inputs),
            Some(Forward::Ops(definition)) => self.apply(id, definition, inputs),
            None => {
                let inputs = inputs.iter().map(Tensor::shallow_clone).collect::<Vec<_>>();
                let children = self.tree.nodes[id].children.iter();
                children.fold(inputs, |inputs, (_, child)| self.call(*child, &inputs))
            }
        };
        if let Some(watcher) = self.watcher {
            watcher.exit(id, &outputs);
        }
        outputs
    }
}

/// One call of a module. A wrong name panics, which ends the run with the module's path.
pub struct Call<'a> {
    run: &'a Run<'a>,
    node: usize,
}

impl Call<'_> {
    /// One of the module's own parameters, in the run's precision and on its device.
    ///
    /// Under ZeRO-3 its memory is freed after the call, so keep neither it nor a view of it.
    pub fn param(&self, name: &str) -> &Tensor {
        self.own(name)
            .unwrap_or_else(|| panic!("it has no parameter `{name}`; add one with `Module::param`"))
    }

    /// One of the module's own buffers, in fp32. Change it in place.
    ///
    /// A change lasts only if the step's update does, and is averaged over the replicas.
    pub fn buffer(&self, name: &str) -> Tensor {
        let buffer = self
            .own(name)
            .unwrap_or_else(|| panic!("it has no buffer `{name}`; add one with `Module::buffer`"));
        match self.run.pass.mode {
            Mode::Training => buffer.shallow_clone(),
            _ => buffer.copy(),
        }
    }

    pub(crate) fn own(&self, name: &str) -> Option<&Tensor> {
        let weight = self.run.weights.resident(self.run.tree.own(self.node, name)?);
        Some(weight.unwrap_or_else(|| panic!("its parameter `{name}` is not on this rank")))
    }

    /// Calls a child that takes one tensor and gives one.
    pub fn child(&self, name: &str, input: &Tensor) -> Tensor {
        match <[Tensor; 1]>::try_from(self.child_many(name, std::slice::from_ref(input))) {
            Ok([output]) => output,
            Err(outputs) => panic!("`{name}` gave {} tensors; use `child_many`", outputs.len()),
        }
    }

    pub fn child_many(&self, name: &str, inputs: &[Tensor]) -> Vec<Tensor> {
        match self.run.tree.find(self.node, name) {
            Some(child) if child != self.node => self.run.call(child, inputs),
            _ => panic!("it has no child `{name}`; add one with `Module::child`"),
        }
    }

    pub(crate) fn pass(&self) -> Pass<'_> {
        self.run.pass
    }

    /// The position of the input's first token.
    pub(crate) fn offset(&self) -> i64 {
        if let Mode::Generating(cache) = self.run.pass.mode { cache.tokens } else { 0 }
    }

    /// Appends keys and values of `[batch, heads, tokens, width]` to any that are cached.
    pub(crate) fn with_past(&self, mut key: Tensor, mut value: Tensor) -> (Tensor, Tensor) {
        if let Mode::Generating(cache) = self.run.pass.mode {
            let mut by_node = cache.by_node.borrow_mut();
            if let Some((past_key, past_value)) = by_node.remove(&self.node) {
                key = Tensor::cat(&[past_key, key], 2);
                value = Tensor::cat(&[past_value, value], 2);
            }
            by_node.insert(self.node, (key.shallow_clone(), value.shallow_clone()));
        }
        (key, value)
    }
}

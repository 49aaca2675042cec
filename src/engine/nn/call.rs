//! What a forward function sees of the run.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tch::Tensor;

use super::Tree;

pub type Forward = Rc<dyn Fn(&Call, &[Tensor]) -> Vec<Tensor>>;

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

pub struct Run<'a> {
    pub tree: &'a Tree,
    pub forwards: &'a [Option<Forward>],
    pub weights: &'a dyn Weights,
    pub watcher: Option<&'a dyn Watcher>,
    pub cache: Option<&'a Cache>,
}

impl Run<'_> {
    pub fn at(&self, node: usize) -> Call<'_> {
        Call { run: self, node }
    }

    pub fn call(&self, id: usize, inputs: &[Tensor]) -> Vec<Tensor> {
        if let Some(watcher) = self.watcher {
            watcher.enter(id, inputs);
        }
        let outputs = match &self.forwards[id] {
            Some(forward) => forward(&self.at(id), inputs),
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
        let node = &self.run.tree.nodes[self.node];
        let Some(place) = node.parameter_names.iter().position(|own| own == name) else {
            panic!("it has no parameter `{name}`; add one with `Module::param`");
        };
        let weight = self.run.weights.resident(node.parameters[place]);
        weight.unwrap_or_else(|| panic!("its parameter `{name}` is not on this rank"))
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

    pub(crate) fn training(&self) -> bool {
        self.run.cache.is_none()
    }

    /// The position of the input's first token.
    pub(crate) fn offset(&self) -> i64 {
        self.run.cache.map_or(0, |cache| cache.tokens)
    }

    /// Appends keys and values of `[batch, heads, tokens, width]` to any that are cached.
    pub(crate) fn with_past(&self, mut key: Tensor, mut value: Tensor) -> (Tensor, Tensor) {
        if let Some(cache) = self.run.cache {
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

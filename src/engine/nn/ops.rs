//! The operations that the built-in models are written in. A model is thus stated once, and runs
//! either on tensors or, for `dstop plan`, on sizes alone.

use std::cell::OnceCell;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::plan::cost;

pub type Definition = Rc<dyn Fn(&dyn Ops, &[Value]) -> Vec<Value>>;

pub enum Value {
    Real(Tensor),
    Dry(cost::Tensor),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

#[derive(Clone, Copy)]
pub struct Attention {
    pub head_width: i64,
    pub scale: f64,
    pub dropout: f64,
    /// How many tokens a query sees, itself included, if not all before it.
    pub window: Option<i64>,
}

pub struct RotaryTable {
    /// One for each pair of a head's channels.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub factor: f64,
    pub on_device: OnceCell<Tensor>,
}

/// One call of a module. Operations use the module's own `weight`, and its `bias` if it has one.
pub trait Ops {
    fn call_many(&self, child: &str, inputs: &[Value]) -> Vec<Value>;

    fn call(&self, child: &str, input: &Value) -> Value {
        self.call_many(child, std::slice::from_ref(input)).remove(0)
    }

    fn embedding(&self, ids: &Value, padding: Option<i64>) -> Value;
    /// The position of each token of a row within its sequence.
    fn positions(&self, ids: &Value) -> Value;
    /// With `transposed`, the weight is `[outputs, inputs]`.
    fn linear(&self, x: &Value, transposed: bool) -> Value;
    fn layer_norm(&self, x: &Value, eps: f64) -> Value;
    /// With `from_one`, the weight is added to 1, and all is done in fp32.
    fn rms_norm(&self, x: &Value, eps: f64, from_one: bool) -> Value;
    fn activation(&self, x: &Value, kind: Activation) -> Value;
    fn dropout(&self, x: &Value, rate: f64) -> Value;
    fn add(&self, first: &Value, second: &Value) -> Value;
    /// Adds in place, to a value that no operation has saved.
    fn add_to(&self, sum: Value, term: &Value) -> Value;
    fn multiply(&self, first: &Value, second: &Value) -> Value;
    fn scale(&self, x: &Value, factor: f64) -> Value;
    /// `tanh(x / cap) × cap`.
    fn soft_cap(&self, x: &Value, cap: f64) -> Value;
    /// Cuts the last dimension into equal parts, each as `[batch, heads, tokens, head width]`.
    fn heads(&self, x: &Value, head_width: i64, parts: i64) -> Vec<Value>;
    /// The cosines and sines of `[tokens, head width]` for a hidden state.
    fn angles(&self, hidden: &Value, table: &RotaryTable) -> [Value; 2];
    fn rotate(&self, heads: &Value, cos: &Value, sin: &Value) -> Value;
    /// Causal attention of queries, keys and values within each sequence. The result has its heads
    /// joined again.
    fn attend(&self, heads: [&Value; 3], attention: Attention) -> Value;
    /// The tokens whose logits are wanted: those with labels, or the last while generating.
    fn scored(&self, hidden: &Value) -> Value;
    /// The summed cross-entropy of the logits of `scored` tokens, which are made a chunk at a time.
    /// While generating, the logits themselves.
    fn loss(&self, scored: &Value, vocab: i64, logits: &dyn Fn(&Value) -> Value) -> Value;
}

/// How many tokens' logits are made at once. A GPU needs larger products to be efficient.
pub fn rows_per_chunk(vocab: i64, on_gpu: bool) -> i64 {
    ((if on_gpu { 1 << 27 } else { 1 << 24 }) / vocab).max(128)
}

impl Value {
    pub fn real(&self) -> &Tensor {
        let Self::Real(tensor) = self else { unreachable!("a real pass has real values") };
        tensor
    }

    pub fn into_real(self) -> Tensor {
        let Self::Real(tensor) = self else { unreachable!("a real pass has real values") };
        tensor
    }

    pub fn dry(&self) -> &cost::Tensor {
        let Self::Dry(tensor) = self else { unreachable!("a dry run has dry values") };
        tensor
    }
}

impl Clone for Value {
    fn clone(&self) -> Self {
        match self {
            Self::Real(tensor) => Self::Real(tensor.shallow_clone()),
            Self::Dry(tensor) => Self::Dry(tensor.clone()),
        }
    }
}

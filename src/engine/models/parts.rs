//! The modules and layers that the built-in models share.

use std::rc::Rc;

use crate::engine::data::ModelSpec;
use crate::engine::nn::{Activation, Definition, Init, LayerSpec, Module, Param, Value};

pub fn activation(kind: Activation) -> Module {
    let type_name = match kind {
        Activation::Gelu => "GELUActivation",
        Activation::GeluTanh => "NewGELUActivation",
        Activation::Relu => "ReLU",
        Activation::Silu => "SiLUActivation",
    };
    Module::new(type_name).define(move |ops, x| ops.activation(x, kind))
}

pub fn embedding(weight: Param, padding: Option<i64>) -> Module {
    let module = Module::new("Embedding").param("weight", weight);
    module.define(move |ops, ids| ops.embedding(ids, padding))
}

pub fn projection(weight: Param) -> Module {
    Module::new("Linear").param("weight", weight).define(|ops, x| ops.linear(x, true))
}

pub fn lm_head(spec: &ModelSpec, tokens: &Param) -> Module {
    let own = || Param::new(&[spec.vocab, spec.width], Init::Normal(spec.init_std));
    projection(if spec.tied { tokens.clone() } else { own() })
}

/// The final norm, the head and the loss, so that no logits pass between layers.
pub fn head_layer(spec: &ModelSpec, norm: &'static str, cap: Option<f64>) -> LayerSpec {
    let vocab = spec.vocab;
    let glue: Definition = Rc::new(move |ops, inputs| {
        let logits = |hidden: &Value| {
            let logits = ops.call("lm_head", hidden);
            cap.map(|cap| ops.soft_cap(&logits, cap)).unwrap_or(logits)
        };
        vec![ops.loss(&ops.call(norm, &ops.scored(&inputs[0])), vocab, &logits)]
    });
    let cost = (spec.vocab * spec.width) as u64;
    LayerSpec { uses: vec![norm.into(), "lm_head".into()], glue: Some(("", glue)), cost }
}

/// One layer for each block. `weights` is the number of elements in one block's matrices.
pub fn block_layers(spec: &ModelSpec, list: &str, weights: i64, seq_len: i64) -> Vec<LayerSpec> {
    let cost = (weights + 2 * seq_len * spec.heads * spec.head_width) as u64;
    let layer = |index| LayerSpec { uses: vec![format!("{list}.{index}")], glue: None, cost };
    (0..spec.layers).map(layer).collect()
}

pub fn module_list(blocks: impl Iterator<Item = Module>) -> Module {
    let list = Module::new("ModuleList");
    blocks.enumerate().fold(list, |list, (index, block)| list.child(index, block))
}

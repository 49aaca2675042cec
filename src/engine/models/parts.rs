//! The modules and layers that the built-in models share.

use tch::{Kind, Tensor};

use crate::engine::data::{Activation, ModelSpec};
use crate::engine::ffi::autograd::affine;
use crate::engine::nn::{Call, Glue, Init, LayerSpec, Module, Param};

pub fn activation(kind: Activation) -> Module {
    match kind {
        Activation::Gelu => Module::new("GELUActivation").forward(|_, x| x.gelu("none")),
        Activation::GeluTanh => Module::new("NewGELUActivation").forward(|_, x| x.gelu("tanh")),
        Activation::Relu => Module::new("ReLU").forward(|_, x| x.relu()),
        Activation::Silu => Module::new("SiLUActivation").forward(|_, x| x.silu()),
    }
}

pub fn embedding(weight: Param, padding: Option<i64>) -> Module {
    Module::new("Embedding").param("weight", weight).forward(move |call, ids| {
        Tensor::embedding(call.param("weight"), ids, padding.unwrap_or(-1), false, false)
    })
}

pub fn projection(weight: Param, bias: Option<Param>) -> Module {
    let module = Module::new("Linear").param("weight", weight);
    match bias {
        Some(bias) => module
            .param("bias", bias)
            .forward(|call, x| affine(x, call.param("weight"), Some(call.param("bias")), true)),
        None => module.forward(|call, x| affine(x, call.param("weight"), None, true)),
    }
}

pub fn lm_head(spec: &ModelSpec, tokens: &Param) -> Module {
    let own = || Param::new(&[spec.vocab, spec.width], Init::Normal(spec.init_std));
    projection(if spec.tied { tokens.clone() } else { own() }, None)
}

/// The final norm and the head. The loss joins this layer, so the logits are never held.
pub fn head_layer(spec: &ModelSpec, norm: &'static str) -> LayerSpec {
    let glue: Glue = Box::new(move |call, inputs| {
        let hidden = &inputs[0];
        let hidden = if call.training() { hidden.shallow_clone() } else { hidden.select(1, -1) };
        vec![call.child("lm_head", &call.child(norm, &hidden))]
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

/// Causal attention over split heads; the result has them joined again.
pub fn attend(call: &Call, [query, key, value]: [Tensor; 3], scale: f64, dropout: f64) -> Tensor {
    let (key, value) = call.with_past(key, value);
    let dropout = if call.training() { dropout } else { 0.0 };
    // After the prompt there is one query at a time, and it sees every key.
    let causal = call.offset() == 0;
    let groups = query.size()[1] / key.size()[1];
    // CUDA's fused fp32 kernel takes no grouped heads, and the fallback's memory is quadratic.
    let repeats = groups > 1 && query.device().is_cuda() && query.kind() == Kind::Float;
    let [key, value] = [key, value].map(|heads| match repeats {
        true => heads.unsqueeze(2).expand([-1, -1, groups, -1, -1], false).flatten(1, 2),
        false => heads,
    });
    let (mask, is_grouped) = (None::<Tensor>, groups > 1 && !repeats);
    let mixed = Tensor::scaled_dot_product_attention(
        &query, &key, &value, mask, dropout, causal, scale, is_grouped,
    );
    mixed.transpose(1, 2).flatten(2, 3)
}

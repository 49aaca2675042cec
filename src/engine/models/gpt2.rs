//! GPT-2.

use tch::{Kind, Tensor};

use super::parts::{activation, attend, block_layers, embedding, head_layer, lm_head, module_list};
use crate::engine::data::{Gpt2, ModelSpec};
use crate::engine::ffi::autograd::affine;
use crate::engine::nn::{Glue, Init, LayerSpec, Module, Param};

pub fn build(spec: &ModelSpec, gpt2: &Gpt2, seq_len: i64) -> (Module, Vec<LayerSpec>) {
    let table = |rows| Param::new(&[rows, spec.width], Init::Normal(spec.init_std));
    let tokens = table(spec.vocab);
    // All blocks share one instance of the activation.
    let act = activation(spec.activation);
    let transformer = Module::new("GPT2Model")
        .child("wte", embedding(tokens.clone(), None))
        .child("wpe", embedding(table(spec.positions), None))
        .child("drop", dropout(gpt2.embedding_dropout))
        .child("h", module_list((0..spec.layers).map(|index| block(spec, gpt2, index, &act))))
        .child("ln_f", layer_norm(spec));
    let root = Module::new("GPT2LMHeadModel")
        .child("transformer", transformer)
        .child("lm_head", lm_head(spec, &tokens));

    let embed: Glue = Box::new(|call, inputs| {
        let ids = &inputs[0];
        let end = call.offset() + ids.size()[1];
        let positions = Tensor::arange_start(call.offset(), end, (Kind::Int64, ids.device()));
        vec![call.child("drop", &(call.child("wte", ids) + call.child("wpe", &positions)))]
    });
    let uses = ["wte", "wpe", "drop"].map(|name| format!("transformer.{name}")).into();
    let mut layers = vec![LayerSpec { uses, glue: Some(("transformer", embed)), cost: 0 }];
    let weights = spec.width * (4 * spec.width + 2 * spec.mlp_width);
    layers.extend(block_layers(spec, "transformer.h", weights, seq_len));
    layers.push(head_layer(spec, "transformer.ln_f"));
    (root, layers)
}

fn block(spec: &ModelSpec, gpt2: &Gpt2, index: i64, act: &Module) -> Module {
    let mlp = Module::new("GPT2MLP")
        .child("c_fc", conv1d(spec.width, spec.mlp_width, spec.init_std))
        .child("c_proj", conv1d(spec.mlp_width, spec.width, residual_std(spec)))
        .child("act", act.clone())
        .child("dropout", dropout(gpt2.residual_dropout))
        .forward(|call, x| {
            let hidden = call.child("act", &call.child("c_fc", x));
            call.child("dropout", &call.child("c_proj", &hidden))
        });
    Module::new("GPT2Block")
        .child("ln_1", layer_norm(spec))
        .child("attn", attention(spec, gpt2, index))
        .child("ln_2", layer_norm(spec))
        .child("mlp", mlp)
        .forward(|call, x| {
            let x = x + call.child("attn", &call.child("ln_1", x));
            &x + call.child("mlp", &call.child("ln_2", &x))
        })
}

fn attention(spec: &ModelSpec, gpt2: &Gpt2, index: i64) -> Module {
    let (width, head_width, rate) = (spec.width, spec.head_width, spec.attention_dropout);
    let by_width = if gpt2.scale_by_head_width { (head_width as f64).sqrt() } else { 1.0 };
    let by_layer = if gpt2.scale_by_layer { (index + 1) as f64 } else { 1.0 };
    Module::new("GPT2Attention")
        .child("c_attn", conv1d(width, 3 * width, spec.init_std))
        .child("c_proj", conv1d(width, width, residual_std(spec)))
        // This child is never called, as in `transformers`: fused attention applies the dropout.
        .child("attn_dropout", dropout(rate))
        .child("resid_dropout", dropout(gpt2.residual_dropout))
        .forward(move |call, x| {
            let all_heads = call.child("c_attn", x).unflatten(-1, [-1, head_width]);
            let parts = all_heads.split(width / head_width, 2);
            let heads = [0, 1, 2].map(|part| parts[part].transpose(1, 2));
            let mixed = attend(call, heads, (by_width * by_layer).recip(), rate);
            call.child("resid_dropout", &call.child("c_proj", &mixed))
        })
}

/// The initial deviation of residual projections, scaled down since each block adds two of them.
fn residual_std(spec: &ModelSpec) -> f64 {
    spec.init_std / (2.0 * spec.layers as f64).sqrt()
}

/// A linear layer whose weight is `[inputs, outputs]`, the transpose of `Linear`'s.
fn conv1d(inputs: i64, outputs: i64, std: f64) -> Module {
    Module::new("Conv1D")
        .param("weight", Param::new(&[inputs, outputs], Init::Normal(std)))
        .param("bias", Param::new(&[outputs], Init::Constant(0.0)))
        .forward(|call, x| affine(x, call.param("weight"), Some(call.param("bias")), false))
}

fn layer_norm(spec: &ModelSpec) -> Module {
    let (width, eps) = (spec.width, spec.norm_eps);
    Module::new("LayerNorm")
        .param("weight", Param::new(&[width], Init::Constant(1.0)))
        .param("bias", Param::new(&[width], Init::Constant(0.0)))
        .forward(move |call, x| {
            x.layer_norm([width], Some(call.param("weight")), Some(call.param("bias")), eps, true)
        })
}

fn dropout(rate: f64) -> Module {
    Module::new("Dropout").forward(move |call, x| x.dropout(rate, call.training()))
}

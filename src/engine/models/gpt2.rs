//! GPT-2.

use std::rc::Rc;

use super::parts::{activation, block_layers, embedding, head_layer, lm_head, module_list};
use crate::engine::data::{Gpt2, ModelSpec};
use crate::engine::nn::{Attention, Definition, Init, LayerSpec, Module, Param};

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

    let embed: Definition = Rc::new(|ops, inputs| {
        let positions = ops.positions(&inputs[0]);
        let sum = ops.add(&ops.call("wte", &inputs[0]), &ops.call("wpe", &positions));
        vec![ops.call("drop", &sum)]
    });
    let uses = ["wte", "wpe", "drop"].map(|name| format!("transformer.{name}")).into();
    let mut layers = vec![LayerSpec { uses, glue: Some(("transformer", embed)), cost: 0 }];
    let weights = spec.width * (4 * spec.width + 2 * spec.mlp_width);
    layers.extend(block_layers(spec, "transformer.h", weights, seq_len));
    layers.push(head_layer(spec, "transformer.ln_f", None));
    (root, layers)
}

fn block(spec: &ModelSpec, gpt2: &Gpt2, index: i64, act: &Module) -> Module {
    let mlp = Module::new("GPT2MLP")
        .child("c_fc", conv1d(spec.width, spec.mlp_width, spec.init_std))
        .child("c_proj", conv1d(spec.mlp_width, spec.width, residual_std(spec)))
        .child("act", act.clone())
        .child("dropout", dropout(gpt2.residual_dropout))
        .define(|ops, x| {
            let hidden = ops.call("act", &ops.call("c_fc", x));
            ops.call("dropout", &ops.call("c_proj", &hidden))
        });
    Module::new("GPT2Block")
        .child("ln_1", layer_norm(spec))
        .child("attn", attention(spec, gpt2, index))
        .child("ln_2", layer_norm(spec))
        .child("mlp", mlp)
        .define(|ops, x| {
            let x = ops.add(x, &ops.call("attn", &ops.call("ln_1", x)));
            ops.add(&x, &ops.call("mlp", &ops.call("ln_2", &x)))
        })
}

fn attention(spec: &ModelSpec, gpt2: &Gpt2, index: i64) -> Module {
    let (width, head_width, rate) = (spec.width, spec.head_width, spec.attention_dropout);
    let by_width = if gpt2.scale_by_head_width { (head_width as f64).sqrt() } else { 1.0 };
    let by_layer = if gpt2.scale_by_layer { (index + 1) as f64 } else { 1.0 };
    let scale = (by_width * by_layer).recip();
    let attention = Attention { head_width, scale, dropout: rate, window: None };
    Module::new("GPT2Attention")
        .child("c_attn", conv1d(width, 3 * width, spec.init_std))
        .child("c_proj", conv1d(width, width, residual_std(spec)))
        // This child is never called, as in `transformers`: fused attention applies the dropout.
        .child("attn_dropout", dropout(rate))
        .child("resid_dropout", dropout(gpt2.residual_dropout))
        .define(move |ops, x| {
            let heads = ops.heads(&ops.call("c_attn", x), head_width, 3);
            let mixed = ops.attend([&heads[0], &heads[1], &heads[2]], attention);
            ops.call("resid_dropout", &ops.call("c_proj", &mixed))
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
        .define(|ops, x| ops.linear(x, false))
}

fn layer_norm(spec: &ModelSpec) -> Module {
    let (width, eps) = (spec.width, spec.norm_eps);
    Module::new("LayerNorm")
        .param("weight", Param::new(&[width], Init::Constant(1.0)))
        .param("bias", Param::new(&[width], Init::Constant(0.0)))
        .define(move |ops, x| ops.layer_norm(x, eps))
}

fn dropout(rate: f64) -> Module {
    Module::new("Dropout").define(move |ops, x| ops.dropout(x, rate))
}

//! The Llama family: Llama, Mistral, Qwen2, Qwen3, SmolLM3 and Gemma 3.

use std::rc::Rc;

use super::parts::{
    activation, block_layers, embedding, head_layer, lm_head, module_list, projection,
};
use crate::engine::data::{Llama, LlamaBlock, ModelSpec, Rotary};
use crate::engine::nn::{
    Attention, Definition, Init, LayerSpec, Module, Ops, Param, RotaryTable, Value,
};

pub fn build(spec: &ModelSpec, llama: &Llama, seq_len: i64) -> (Module, Vec<LayerSpec>) {
    let parts = Parts { spec, llama };
    let tokens = Param::new(&[spec.vocab, spec.width], Init::Normal(spec.init_std));
    let model = (parts.module(if llama.is_gemma { "TextModel" } else { "Model" }))
        .child("embed_tokens", parts.embedding(tokens.clone()))
        .child("layers", module_list(llama.blocks.iter().map(|&block| parts.block(block))))
        .child("norm", parts.rms_norm(spec.width))
        .child("rotary_emb", parts.rotary());
    let root =
        parts.module("ForCausalLM").child("model", model).child("lm_head", lm_head(spec, &tokens));

    // The cosines and sines travel beside the hidden state, through every block.
    let embed: Definition = Rc::new(|ops, inputs| {
        let mut outputs = vec![ops.call("embed_tokens", &inputs[0])];
        outputs.extend(ops.call_many("rotary_emb", &outputs));
        outputs
    });
    let uses = vec!["model.embed_tokens".into(), "model.rotary_emb".into()];
    let mut layers = vec![LayerSpec { uses, glue: Some(("model", embed)), cost: 0 }];
    let attention = 2 * (spec.heads + llama.kv_heads) * spec.head_width;
    let weights = spec.width * (attention + 3 * spec.mlp_width);
    layers.extend(block_layers(spec, "model.layers", weights, seq_len));
    layers.push(head_layer(spec, "model.norm", llama.logit_cap));
    (root, layers)
}

struct Parts<'a> {
    spec: &'a ModelSpec,
    llama: &'a Llama,
}

impl Parts<'_> {
    fn module(&self, class: &str) -> Module {
        Module::new(format!("{}{class}", self.llama.class_prefix))
    }

    fn embedding(&self, tokens: Param) -> Module {
        let (padding, factor) = (self.llama.padding_token, (self.spec.width as f64).sqrt());
        if !self.llama.is_gemma {
            return embedding(tokens, padding);
        }
        let module = self.module("TextScaledWordEmbedding").param("weight", tokens);
        module.define(move |ops, ids| ops.scale(&ops.embedding(ids, padding), factor))
    }

    fn linear(&self, inputs: i64, outputs: i64, bias: bool) -> Module {
        let module = projection(Param::new(&[outputs, inputs], Init::Normal(self.spec.init_std)));
        if bias {
            module.param("bias", Param::new(&[outputs], Init::Constant(0.0)))
        } else {
            module
        }
    }

    fn block(&self, block: LlamaBlock) -> Module {
        let norm = || self.rms_norm(self.spec.width);
        let module = (self.module("DecoderLayer"))
            .child("self_attn", self.attention(block))
            .child("mlp", self.mlp())
            .child("input_layernorm", norm())
            .child("post_attention_layernorm", norm());
        let attend = move |ops: &dyn Ops, inputs: &[Value]| {
            let angles = block.rotary.map_or(&[][..], |table| &inputs[1 + 2 * table..][..2]);
            let normed = before(ops.call("input_layernorm", &inputs[0]), angles);
            ops.call_many("self_attn", &normed).remove(0)
        };
        if !self.llama.is_gemma {
            return module.define_many(move |ops, inputs| {
                let x = ops.add(&inputs[0], &attend(ops, inputs));
                let branch = ops.call("mlp", &ops.call("post_attention_layernorm", &x));
                before(ops.add(&x, &branch), &inputs[1..])
            });
        }
        // Gemma also normalises what each branch gives.
        (module.child("pre_feedforward_layernorm", norm()))
            .child("post_feedforward_layernorm", norm())
            .define_many(move |ops, inputs| {
                let x = ops
                    .add(&inputs[0], &ops.call("post_attention_layernorm", &attend(ops, inputs)));
                let branch = ops.call("mlp", &ops.call("pre_feedforward_layernorm", &x));
                before(ops.add(&x, &ops.call("post_feedforward_layernorm", &branch)), &inputs[1..])
            })
    }

    fn attention(&self, LlamaBlock { window, .. }: LlamaBlock) -> Module {
        let (spec, llama) = (self.spec, self.llama);
        let (head_width, norms_heads) = (spec.head_width, llama.norms_heads);
        let (scale, dropout) = (llama.attention_scale, spec.attention_dropout);
        let into_heads = |heads| self.linear(spec.width, heads * head_width, llama.qkv_bias);
        let mut module = (self.module("Attention"))
            .child("q_proj", into_heads(spec.heads))
            .child("k_proj", into_heads(llama.kv_heads))
            .child("v_proj", into_heads(llama.kv_heads))
            .child("o_proj", self.linear(spec.heads * head_width, spec.width, llama.output_bias));
        for name in ["q_norm", "k_norm"].into_iter().filter(|_| norms_heads) {
            module = module.child(name, self.rms_norm(head_width));
        }
        module.define_many(move |ops, inputs| {
            let heads = |name| ops.heads(&ops.call(name, &inputs[0]), head_width, 1).remove(0);
            let rotated = |name, norm| {
                let x = if norms_heads { ops.call(norm, &heads(name)) } else { heads(name) };
                if let [_, cos, sin] = inputs { ops.rotate(&x, cos, sin) } else { x }
            };
            let heads = [rotated("q_proj", "q_norm"), rotated("k_proj", "k_norm"), heads("v_proj")];
            let mixed =
                ops.attend(heads.each_ref(), Attention { head_width, scale, dropout, window });
            drop(heads);
            vec![ops.call("o_proj", &mixed)]
        })
    }

    fn mlp(&self) -> Module {
        let (width, hidden, bias) = (self.spec.width, self.spec.mlp_width, self.llama.mlp_bias);
        (self.module("MLP"))
            .child("gate_proj", self.linear(width, hidden, bias))
            .child("up_proj", self.linear(width, hidden, bias))
            .child("down_proj", self.linear(hidden, width, bias))
            .child("act_fn", activation(self.spec.activation))
            .define(|ops, x| {
                let gate = ops.call("act_fn", &ops.call("gate_proj", x));
                let hidden = ops.multiply(&gate, &ops.call("up_proj", x));
                drop(gate);
                ops.call("down_proj", &hidden)
            })
    }

    fn rms_norm(&self, width: i64) -> Module {
        let (eps, from_one) = (self.spec.norm_eps, self.llama.is_gemma);
        (self.module("RMSNorm"))
            .param("weight", Param::new(&[width], Init::Constant(if from_one { 0.0 } else { 1.0 })))
            .define(move |ops, x| ops.rms_norm(x, eps, from_one))
    }

    /// Gives the cosines and the sines of each rotary table.
    fn rotary(&self) -> Module {
        let table = |Rotary { frequencies, factor }| RotaryTable {
            frequencies,
            factor,
            on_device: Default::default(),
        };
        let tables: Vec<_> = self.llama.rotaries.iter().cloned().map(table).collect();
        self.module("RotaryEmbedding").define_many(move |ops, inputs| {
            tables.iter().flat_map(|table| ops.angles(&inputs[0], table)).collect()
        })
    }
}

fn before(hidden: Value, angles: &[Value]) -> Vec<Value> {
    [hidden].into_iter().chain(angles.iter().cloned()).collect()
}

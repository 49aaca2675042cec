//! The Llama family: Llama, Mistral and Qwen2.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use super::parts::{
    activation, attend, block_layers, embedding, head_layer, lm_head, module_list, projection,
};
use crate::engine::data::{Llama, ModelSpec};
use crate::engine::nn::{Glue, Init, LayerSpec, Module, Param};

pub fn build(spec: &ModelSpec, llama: &Llama, seq_len: i64) -> (Module, Vec<LayerSpec>) {
    let parts = Parts { spec, llama };
    let tokens = Param::new(&[spec.vocab, spec.width], Init::Normal(spec.init_std));
    let model = (parts.module("Model"))
        .child("embed_tokens", embedding(tokens.clone(), llama.padding_token))
        .child("layers", module_list((0..spec.layers).map(|_| parts.block())))
        .child("norm", parts.rms_norm())
        .child("rotary_emb", parts.rotary());
    let root =
        parts.module("ForCausalLM").child("model", model).child("lm_head", lm_head(spec, &tokens));

    // The cosines and sines travel beside the hidden state, through every block.
    let embed: Glue = Box::new(|call, inputs| {
        let mut outputs = vec![call.child("embed_tokens", &inputs[0])];
        outputs.extend(call.child_many("rotary_emb", &outputs));
        outputs
    });
    let uses = vec!["model.embed_tokens".into(), "model.rotary_emb".into()];
    let mut layers = vec![LayerSpec { uses, glue: Some(("model", embed)), cost: 0 }];
    let attention = 2 * (spec.heads + llama.kv_heads) * spec.head_width;
    let weights = spec.width * (attention + 3 * spec.mlp_width);
    layers.extend(block_layers(spec, "model.layers", weights, seq_len));
    layers.push(head_layer(spec, "model.norm"));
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

    fn linear(&self, inputs: i64, outputs: i64, bias: bool) -> Module {
        let weight = Param::new(&[outputs, inputs], Init::Normal(self.spec.init_std));
        projection(weight, bias.then(|| Param::new(&[outputs], Init::Constant(0.0))))
    }

    fn block(&self) -> Module {
        (self.module("DecoderLayer"))
            .child("self_attn", self.attention())
            .child("mlp", self.mlp())
            .child("input_layernorm", self.rms_norm())
            .child("post_attention_layernorm", self.rms_norm())
            .forward_many(|call, inputs| {
                let with_angles = |x| vec![x, inputs[1].shallow_clone(), inputs[2].shallow_clone()];
                let normed = with_angles(call.child("input_layernorm", &inputs[0]));
                let x = &inputs[0] + &call.child_many("self_attn", &normed)[0];
                with_angles(&x + call.child("mlp", &call.child("post_attention_layernorm", &x)))
            })
    }

    fn attention(&self) -> Module {
        let (spec, llama) = (self.spec, self.llama);
        let (head_width, rate) = (spec.head_width, spec.attention_dropout);
        let into_heads = |heads| self.linear(spec.width, heads * head_width, llama.qkv_bias);
        (self.module("Attention"))
            .child("q_proj", into_heads(spec.heads))
            .child("k_proj", into_heads(llama.kv_heads))
            .child("v_proj", into_heads(llama.kv_heads))
            .child("o_proj", self.linear(spec.heads * head_width, spec.width, llama.output_bias))
            .forward_many(move |call, inputs| {
                let split = |x: Tensor| x.unflatten(-1, [-1, head_width]).transpose(1, 2);
                let heads = |name| split(call.child(name, &inputs[0]));
                let rotated = |name| rotate(&heads(name), &inputs[1], &inputs[2]);
                let heads = [rotated("q_proj"), rotated("k_proj"), heads("v_proj")];
                let mixed = attend(call, heads, (head_width as f64).sqrt().recip(), rate);
                vec![call.child("o_proj", &mixed)]
            })
    }

    fn mlp(&self) -> Module {
        let (width, hidden, bias) = (self.spec.width, self.spec.mlp_width, self.llama.mlp_bias);
        (self.module("MLP"))
            .child("gate_proj", self.linear(width, hidden, bias))
            .child("up_proj", self.linear(width, hidden, bias))
            .child("down_proj", self.linear(hidden, width, bias))
            .child("act_fn", activation(self.spec.activation))
            .forward(|call, x| {
                let gate = call.child("act_fn", &call.child("gate_proj", x));
                call.child("down_proj", &(gate * call.child("up_proj", x)))
            })
    }

    fn rms_norm(&self) -> Module {
        let (width, eps) = (self.spec.width, self.spec.norm_eps);
        (self.module("RMSNorm"))
            .param("weight", Param::new(&[width], Init::Constant(1.0)))
            .forward(move |call, x| x.rms_norm([width], Some(call.param("weight")), eps))
    }

    /// The rotary embedding: cosines and sines of `[tokens, head width]`, computed in fp32.
    fn rotary(&self) -> Module {
        let (frequencies, factor) =
            (self.llama.rotary_frequencies.clone(), self.llama.rotary_factor);
        let on_device = OnceCell::new();
        self.module("RotaryEmbedding").forward_many(move |call, inputs| {
            let x = &inputs[0];
            let frequencies = on_device
                .get_or_init(|| Tensor::from_slice(&frequencies.repeat(2)).to_device(x.device()));
            let end = call.offset() + x.size()[1];
            let positions = Tensor::arange_start(call.offset(), end, (Kind::Float, x.device()));
            let angles = positions.unsqueeze(1) * frequencies;
            [angles.cos(), angles.sin()].map(|part| (part * factor).to_kind(x.kind())).into()
        })
    }
}

fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor {
    let halves = x.chunk(2, -1);
    (x * cos).addcmul(&Tensor::cat(&[&halves[1].neg(), &halves[0]], -1), sin)
}

//! A model's files, and the architecture that its config.json describes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFiles {
    /// The model's short name, for the screen's header.
    pub name: String,
    /// config.json with `[model.config]` applied and the token ids of the tokenizer in use; an
    /// export writes it back.
    pub config_json: serde_json::Map<String, serde_json::Value>,
    pub spec: ModelSpec,
    /// The safetensors files; empty under `init = "random"`.
    pub weights: Vec<PathBuf>,
    /// Files that an export copies beside the weights, such as the tokenizer's.
    pub companions: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    pub vocab: i64,
    pub width: i64,
    pub layers: i64,
    pub heads: i64,
    pub head_width: i64,
    pub mlp_width: i64,
    pub positions: i64,
    pub activation: Activation,
    pub norm_eps: f64,
    pub tied: bool,
    pub init_std: f64,
    pub attention_dropout: f64,
    pub end_tokens: Vec<i64>,
    pub family: Family,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Family {
    Gpt2(Gpt2),
    Llama(Llama),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpt2 {
    pub embedding_dropout: f64,
    pub residual_dropout: f64,
    pub scale_by_head_width: bool,
    pub scale_by_layer: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama {
    /// What `transformers` starts its class names with: `Llama`, `Mistral` or `Qwen2`.
    pub class_prefix: String,
    pub kv_heads: i64,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// The embedding row that gets no gradient.
    pub padding_token: Option<i64>,
    /// One frequency for each pair of a head's channels, with the rotary scaling applied.
    pub rotary_frequencies: Vec<f32>,
    /// The factor that multiplies the rotary cosines and sines.
    pub rotary_factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

//! A model's files, and the architecture that its config.json describes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::engine::nn::Activation;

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
    pub lora: Option<LoraSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoraSpec {
    pub rank: i64,
    pub alpha: f64,
    pub dropout: f64,
    /// Patterns of linear layers; empty means all those of the blocks.
    pub targets: Vec<String>,
    /// The safetensors file of the adapter that training starts from.
    pub weights: Option<PathBuf>,
}

impl LoraSpec {
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }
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
    /// What `transformers` starts its class names with, such as `Llama` or `Qwen3`.
    pub class_prefix: String,
    /// Gemma scales its embeddings, adds 1 to its norms' weights, and has four norms in a block.
    pub is_gemma: bool,
    /// Whether each head's queries and keys are normalised.
    pub norms_heads: bool,
    pub attention_scale: f64,
    pub logit_cap: Option<f64>,
    pub kv_heads: i64,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// The embedding row that gets no gradient.
    pub padding_token: Option<i64>,
    /// One table, or for Gemma a second for the blocks that have a window.
    pub rotaries: Vec<Rotary>,
    pub blocks: Vec<LlamaBlock>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotary {
    /// One frequency for each pair of a head's channels, with the rotary scaling applied.
    pub frequencies: Vec<f32>,
    /// The factor that multiplies the rotary cosines and sines.
    pub factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LlamaBlock {
    /// How many tokens a query sees, itself included, if not all before it.
    pub window: Option<i64>,
    /// The index of its rotary table, if it has positions at all.
    pub rotary: Option<usize>,
}

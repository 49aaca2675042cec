//! A finished run's snapshot and weights, and ways to compare them.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Sandbox, module};

pub type Weights = BTreeMap<String, Vec<f32>>;

/// Plain SGD without clipping, since Adam and clipping both hide a wrongly scaled gradient.
pub const PLAIN_SGD: &str = "optimizer.type=sgd optimizer.lr=0.1 train.clip=0";
pub const GRID: &str = "parallel.data=2 parallel.pipeline=2 parallel.zero=3";
pub const DROPOUT: &str =
    "model.config.attn_pdrop=0.2 model.config.embd_pdrop=0.2 model.config.resid_pdrop=0.2";

pub struct Trained {
    pub snapshot: Value,
    pub weights: Weights,
}

/// `--set` flags from settings that spaces separate; other flags pass through.
pub fn flags(settings: &str) -> Vec<String> {
    let flag =
        |word: &str| if word.starts_with("--") { word.into() } else { format!("--set={word}") };
    settings.split_whitespace().map(flag).collect()
}

pub fn strs(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}

/// Trains the sandbox's train.toml.
#[track_caller]
pub fn train(sandbox: &Sandbox, settings: &str) -> Trained {
    let snapshot = sandbox.train(&strs(&flags(&format!("--export=out --overwrite {settings}"))));
    Trained { snapshot, weights: read(&sandbox.path("out/model.safetensors")) }
}

#[track_caller]
pub fn case(name: &str, settings: &str) -> Trained {
    let sandbox = Sandbox::new();
    let snapshot = sandbox.train_case(name, &strs(&flags(&format!("--export=out {settings}"))));
    Trained { snapshot, weights: read(&sandbox.path("out/model.safetensors")) }
}

/// A sandbox whose train.toml is a tiny Llama with grouped-query attention and an untied head.
pub fn llama() -> Sandbox {
    let sandbox = Sandbox::tiny();
    let config = sandbox.read("train.toml");
    let model = r#"
        [model]
        init = "random"
        [model.config]
        model_type = "llama"
        vocab_size = 256
        max_position_embeddings = 32
        hidden_size = 16
        intermediate_size = 21
        num_hidden_layers = 4
        num_attention_heads = 4
        num_key_value_heads = 2
        initializer_range = 0.1
        tie_word_embeddings = false
    "#;
    sandbox.write("train.toml", format!("{model}\n{}", &config[config.find("[data]").unwrap()..]));
    sandbox
}

pub fn read(file: &Path) -> Weights {
    let bytes = std::fs::read(file).unwrap();
    let floats =
        |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.into(), floats(view.data())))
        .collect()
}

impl Trained {
    pub fn column(&self, field: &str) -> Vec<Value> {
        self.snapshot["steps"].as_array().unwrap().iter().map(|step| step[field].clone()).collect()
    }

    /// Every weight, and the loss and gradient norm of every step that this run took.
    #[track_caller]
    pub fn assert_like(&self, serial: &Self, tolerance: f32, what: &str) {
        assert!(self.weights.keys().eq(serial.weights.keys()), "{what}");
        for (name, expected) in &serial.weights {
            assert_eq!(self.weights[name].len(), expected.len());
            for (found, expected) in self.weights[name].iter().zip(expected) {
                assert!(
                    (found - expected).abs() <= tolerance,
                    "{what}: {name} has {found}, not {expected}"
                );
            }
        }
        assert_eq!(self.snapshot["step"], serial.snapshot["step"]);
        for field in ["loss", "grad_norm"] {
            for (found, expected) in
                self.column(field).iter().rev().zip(serial.column(field).iter().rev())
            {
                let close = found
                    .as_f64()
                    .zip(expected.as_f64())
                    .is_some_and(|(a, b)| (a - b).abs() <= 10.0 * f64::from(tolerance) * b);
                assert!(close || found == expected, "{what}: {field} is {found}, not {expected}");
            }
        }
    }
}

/// A module's FLOPs in the forward and the backward pass.
#[track_caller]
pub fn flops(snapshot: &Value, path: &str) -> [u64; 2] {
    ["forward", "backward"].map(|pass| module(snapshot, path)["flops"][pass].as_u64().unwrap())
}

/// What must not depend on the layout: each module's parameters, calls and FLOPs.
pub fn counts(snapshot: &Value) -> Vec<Value> {
    let row = |row: &Value| {
        json!([
            row["path"],
            row["params"],
            row["calls"],
            row["flops"]["forward"],
            row["flops"]["backward"]
        ])
    };
    snapshot["modules"].as_array().unwrap().iter().map(row).collect()
}

/// One of `ranks[].bytes`, by rank.
pub fn bytes(snapshot: &Value, what: &str) -> Vec<u64> {
    snapshot["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rank["bytes"][what].as_u64().unwrap())
        .collect()
}

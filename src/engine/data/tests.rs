//! Model folders, and the scratch folder that the corpus's tests share.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::config::{self, Config, Workload};
use crate::error::Failure;

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("a [b] ").tempdir().unwrap())
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn config(&self, toml: &str) -> Config {
        config::load(Some(&self.write("train.toml", toml)), &[], Workload::Configured).unwrap()
    }

    pub fn prepare(&self, toml: &str) -> Result<Inputs, Failure> {
        prepare(&mut self.config(toml), Arc::new(drop), |_, _| Ok(()))
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Failure>, words: &str) {
    let failure = result.err().unwrap_or_else(|| panic!("not refused with {words:?}"));
    assert!(failure.code == 2 && failure.message.contains(words), "{failure:?} lacks {words:?}");
}

const FOLDER: &str =
    "data = { path = 'a.txt', tokenizer = 'bytes', seq_len = 8 }\n[model]\nsource = './m'\n";

fn described(config_json: Value, overrides: &str) -> Result<ModelFiles, Failure> {
    let scratch = Scratch::new();
    scratch.write("m/config.json", format!("{config_json:#}"));
    Ok(preview(&mut scratch.config(&format!("{FOLDER}[model.config]\n{overrides}")))?.0)
}

fn llama(settings: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 16, "num_attention_heads": 2,
        "max_position_embeddings": 1024,
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config
}

fn family(model: &ModelFiles) -> &Llama {
    let Family::Llama(llama) = &model.spec.family else { panic!("not a Llama") };
    llama
}

/// The expected values were printed by `LlamaRotaryEmbedding` of transformers 5.27.
#[test]
fn rotary_scalings_match_transformers_in_both_spellings() {
    #[rustfmt::skip]
    let cases = [
        (json!({"type": "dynamic", "factor": 4}), [1.0, 0.2114742, 0.04472136, 0.009457416], 1.0),
        (json!({"type": "linear", "factor": 4}), [0.25, 0.05286856, 0.01118034, 0.002364354], 1.0),
        (json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 100}), [1.0, 0.1723517, 0.00559017, 0.001182177], 1.0),
        (json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}), [1.0, 0.1586057, 0.02236068, 0.002364354], 1.138629436),
        (json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "truncate": false, "mscale": 1, "mscale_all_dim": 0.5, "beta_fast": 8}), [1.0, 0.2114742, 0.02085817, 0.002364354], 1.064821625),
        (json!({"rope_type": "longrope", "original_max_position_embeddings": 256, "short_factor": [1, 1.5, 2, 2.5], "long_factor": [2, 3, 4, 5]}), [1.0, 0.1409828, 0.02236068, 0.003782966], 1.118033989),
    ];
    for (mut scaling, frequencies, factor) in cases {
        let old =
            described(llama(json!({"rope_theta": 500, "rope_scaling": scaling})), "").unwrap();
        scaling["rope_theta"] = json!(500);
        let new = described(llama(json!({"rope_parameters": scaling})), "").unwrap();
        assert_eq!(old.spec, new.spec);
        assert!((family(&new).rotaries[0].factor - factor).abs() < 1e-8, "{scaling}");
        for (ours, theirs) in family(&new).rotaries[0].frequencies.iter().zip(frequencies) {
            assert!((ours / theirs - 1.0f32).abs() < 1e-6, "{scaling}: {ours} {theirs}");
        }
    }
}

#[test]
fn an_override_in_the_old_spelling_wins_and_is_exported() {
    let model = described(llama(json!({"rope_parameters": {"rope_theta": 5}})), "rope_theta = 16");
    let model = model.unwrap();
    assert_eq!(family(&model).rotaries[0].frequencies, [1.0, 0.5, 0.25, 0.125]);
    assert_eq!(described(model.config_json.clone().into(), "").unwrap().spec, model.spec);
}

#[test]
fn each_family_has_its_defaults() {
    let gpt2 = described(json!({"model_type": "gpt2"}), "num_hidden_layers = '3'").unwrap();
    let spec = &gpt2.spec;
    assert_eq!((spec.layers, spec.mlp_width, spec.tied, spec.vocab), (3, 3072, true, 50257));
    assert_eq!(gpt2.config_json["n_layer"], 3);
    let qwen = described(json!({"model_type": "qwen2", "sliding_window": 4}), "").unwrap();
    assert!(family(&qwen).qkv_bias && !family(&qwen).output_bias && !qwen.spec.tied);
    let mistral = described(json!({"model_type": "mistral"}), "").unwrap();
    assert_eq!((family(&mistral).kv_heads, family(&mistral).blocks[0].window), (8, Some(4096)));
    let windows = |model_type: &str| {
        let model = described(json!({"model_type": model_type}), "").unwrap();
        Vec::from_iter(family(&model).blocks[2..6].iter().map(|it| (it.window, it.rotary)))
    };
    let (local, full) = ((Some(4096), Some(1)), (None, Some(0)));
    assert_eq!(windows("gemma3_text"), [local, local, local, full]);
    assert_eq!(windows("smollm3"), [full, (None, None), full, full]);
}

#[test]
fn what_would_change_the_maths_is_refused_by_name() {
    for (settings, words) in [
        (json!({"model_type": "bert"}), "config.json:2: model_type: \"bert\" is not supported"),
        (json!({"quantization_config": {"bits": 4}}), "config.json:6: quantization_config"),
        (json!({"hidden_act": "mish"}), "hidden_act"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"rope_scaling": {"type": "mrope"}}), "rope_scaling.rope_type"),
        (json!({"num_key_value_heads": 3}), "3 does not divide num_attention_heads"),
        (json!({"max_position_embeddings": 4}), "data.seq_len: 8 is beyond"),
        (json!({"auto_map": {"AutoModelForCausalLM": "x.Y"}}), "its own code"),
        (
            json!({"model_type": "gemma3_text", "num_key_value_heads": 1, "attn_logit_softcapping": 50}),
            "attn_logit_softcapping",
        ),
    ] {
        assert_refused(described(llama(settings), ""), words);
    }
    let slip = described(llama(json!({})), "hiden_size = 8");
    assert_refused(slip, "train.toml:5: model.config.hiden_size: is no setting");
}

#[test]
fn weights_are_listed_and_faults_in_them_named() {
    let header = br#"{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#;
    let whole = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 8]].concat();
    let scratch = Scratch::new();
    scratch.write("a.txt", config::DEMO_TEXT);
    scratch.write("m/config.json", r#"{"model_type": "gpt2"}"#);
    assert_refused(scratch.prepare(FOLDER), "has no model.safetensors");
    let index =
        json!({"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"}});
    scratch.write("m/model.safetensors.index.json", index.to_string());
    let first = scratch.write("m/1.safetensors", &whole);
    assert_refused(scratch.prepare(FOLDER), "has no 2.safetensors");
    for (bytes, words) in [
        (&whole[..whole.len() - 1], "2.safetensors: is truncated"),
        (&whole[..20], "is truncated"),
        (b"", "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "is not a safetensors file"),
    ] {
        scratch.write("m/2.safetensors", bytes);
        assert_refused(scratch.prepare(FOLDER), words);
    }
    let second = scratch.write("m/2.safetensors", &whole);
    assert_eq!(scratch.prepare(FOLDER).unwrap().model.weights, [first, second]);
}

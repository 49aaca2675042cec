//! The commented config that `dstop init` writes.

use std::path::Path;

use serde_json::json;

use super::keys::Kind;
use super::value;
use crate::error::Failure;

const CHOICES: &str = "\
# freeze = [\"**.0.**\"]            # parameter patterns; this one is the first block
# recompute = true                # activation checkpointing, per block
";

const FINE_TUNING_RATE: &str = "lr = 5e-5                         # with [lora], about 3e-4";

const SMALL_MODEL: &str = "
# A small model from random weights. To fine-tune one instead, run `dstop init MODEL`.
[model.config]
model_type = \"gpt2\"
vocab_size = 256
n_positions = 128
n_embd = 128
n_layer = 4
n_head = 4
";

/// The config for a hub id or a folder; with neither, for a small model that needs no download.
pub fn starter(model: Option<&str>, here: &Path) -> Result<String, Failure> {
    let line = |key: &str, value: &str, comment: &str| {
        format!("{:33} # {comment}", format!("{key} = {}", json!(value)))
    };
    let (mut table, mut tokenizer) = (format!("{CHOICES}{SMALL_MODEL}"), "bytes");
    if let Some(model) = model {
        let source = value::normalise(Kind::Source, &model.into(), here)
            .map_err(|problem| Failure::usage(format!("MODEL {problem}")))?;
        let source = source.as_str().unwrap_or(model);
        let folder = Some(Path::new(source)).filter(|path| path.is_absolute());
        let has = |name: &str| folder.is_none_or(|folder| folder.join(name).exists());
        if !has("config.json") {
            let remedy = "name a model's folder, or a hub id such as distilbert/distilgpt2";
            return Err(Failure::usage(format!("{model} has no config.json; {remedy}")));
        }
        let weights = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"];
        let init = if weights.into_iter().any(has) { "pretrained" } else { "random" };
        table = format!(
            "{}\n{}\n{CHOICES}",
            line("source", folder.map_or(source, |_| model), "a hub id, or a folder"),
            line("init", init, "\"pretrained\" or \"random\""),
        );
        tokenizer = if has("tokenizer.json") { "model" } else { "bytes" };
    }
    let choices = "\"model\", \"bytes\", or the path of a tokenizer.json";
    Ok(include_str!("../../assets/starter.toml")
        .replace("{length}", if model.is_some() { "epochs = 3" } else { "steps = 200" })
        .replace("{warmup}", if model.is_some() { "# warmup_steps" } else { "warmup_steps" })
        .replace("{lr}", if model.is_some() { FINE_TUNING_RATE } else { "lr = 2e-3" })
        .replace("{tokenizer}", &line("tokenizer", tokenizer, choices))
        .replace("{model}", &table))
}

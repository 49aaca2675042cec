//! From config.json to an architecture, with the defaults of `transformers`.

use serde_json::{Value, json};

use super::common::{MAX_LAYERS, MAX_WIDTH, activation, divides, end_tokens};
use super::fields::Fields;
use super::llama::{self, RELATIVES};
use crate::config::value;
use crate::engine::data::{Family, Gpt2, ModelSpec};
use crate::engine::nn::Activation;
use crate::error::Failure;

pub fn spec(fields: &mut Fields) -> Result<ModelSpec, Failure> {
    let families: Vec<_> = ["gpt2"].into_iter().chain(RELATIVES.map(|it| it.model_type)).collect();
    let family = fields.optional("model_type", |given| value::choice(given, &families))?;
    let family = family.ok_or_else(|| {
        fields.error("model_type", format!("is missing; choose from {}", families.join(", ")))
    })?;
    fields.refuse("quantization_config", "quantisation")?;
    fields.refuse("add_cross_attention", "cross attention")?;
    fields.refuse("pruned_heads", "pruning")?;
    fields.refuse("per_layer_config", "a config per layer")?;
    if !fields.flag("is_causal", true)? {
        return Err(fields.error("is_causal", "attention is always causal here; remove the key"));
    }
    let relative = RELATIVES.iter().find(|it| it.model_type == family);
    let (spec, class) = match relative {
        Some(it) => (llama::spec(fields, it)?, format!("{}ForCausalLM", it.class_prefix)),
        None => (gpt2(fields)?, "GPT2LMHeadModel".into()),
    };
    let custom = fields.raw("auto_map").and_then(|map| map.get("AutoModelForCausalLM")).is_some();
    if custom {
        let remedy =
            format!("to train it as a plain {family}, set model.config.auto_map = \"null\"");
        return Err(fields.error("auto_map", format!("the model brings its own code; {remedy}")));
    }
    fields.refuse_unknown_overrides(family)?;
    if fields.raw("auto_map").is_some_and(Value::is_null) {
        fields.take("auto_map");
    }
    fields.json.insert("architectures".into(), json!([class]));
    let seq_len = i64::from(fields.config.seq_len());
    if seq_len > spec.positions {
        let most = spec.positions;
        let problem =
            format!("{seq_len} is beyond the model's {most} positions; use {most} or less");
        return Err(fields.config.error("data.seq_len", problem));
    }
    Ok(spec)
}

fn gpt2(fields: &mut Fields) -> Result<ModelSpec, Failure> {
    for (alias, key) in [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ] {
        fields.size(alias, 1)?;
        if let Some(given) = fields.take(alias).filter(|_| !fields.is_overridden(key)) {
            fields.json.insert(key.into(), given);
        }
    }
    let (width, heads) = (fields.bounded("n_embd", 768, MAX_WIDTH)?, fields.size("n_head", 12)?);
    divides(fields, ("n_head", heads), ("n_embd", width))?;
    let vocab = fields.size("vocab_size", 50257)?;
    Ok(ModelSpec {
        vocab,
        width,
        layers: fields.bounded("n_layer", 12, MAX_LAYERS)?,
        heads,
        head_width: width / heads,
        mlp_width: fields.bounded("n_inner", 4 * width, MAX_WIDTH)?,
        positions: fields.size("n_positions", 1024)?,
        activation: activation(fields, "activation_function", Activation::GeluTanh)?,
        norm_eps: fields.number("layer_norm_epsilon", 1e-5)?,
        tied: fields.flag("tie_word_embeddings", true)?,
        init_std: fields.number("initializer_range", 0.02)?,
        attention_dropout: fields.dropout("attn_pdrop", 0.1)?,
        end_tokens: end_tokens(fields, Some(50256), vocab)?,
        family: Family::Gpt2(Gpt2 {
            embedding_dropout: fields.dropout("embd_pdrop", 0.1)?,
            residual_dropout: fields.dropout("resid_pdrop", 0.1)?,
            scale_by_head_width: fields.flag("scale_attn_weights", true)?,
            scale_by_layer: fields.flag("scale_attn_by_inverse_layer_idx", false)?,
        }),
        lora: None,
    })
}

//! From config.json to an architecture, with the defaults of `transformers`.

use serde_json::{Value, json};

use super::fields::Fields;
use super::rotary;
use crate::config::value;
use crate::engine::data::{Activation, Family, Gpt2, Llama, ModelSpec};
use crate::error::Failure;

const MAX_LAYERS: u64 = 10_000;
const MAX_WIDTH: u64 = 1 << 20;

/// The defaults that differ between the members of the Llama family.
struct Relative {
    class_prefix: &'static str,
    vocab: i64,
    mlp_width: i64,
    kv_heads: Option<i64>,
    positions: i64,
    end_token: Option<i64>,
}

#[rustfmt::skip]
const RELATIVES: [Relative; 3] = [
    Relative { class_prefix: "Llama", vocab: 32000, mlp_width: 11008, kv_heads: None, positions: 2048, end_token: Some(2) },
    Relative { class_prefix: "Mistral", vocab: 32000, mlp_width: 14336, kv_heads: Some(8), positions: 131072, end_token: Some(2) },
    Relative { class_prefix: "Qwen2", vocab: 151936, mlp_width: 22016, kv_heads: Some(32), positions: 32768, end_token: None },
];

pub fn spec(fields: &mut Fields) -> Result<ModelSpec, Failure> {
    let families = ["gpt2", "llama", "mistral", "qwen2"];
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
    let relative = RELATIVES.iter().find(|it| it.class_prefix.eq_ignore_ascii_case(family));
    let (spec, class) = match relative {
        Some(it) => (llama(fields, it)?, format!("{}ForCausalLM", it.class_prefix)),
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
    })
}

fn llama(fields: &mut Fields, relative: &Relative) -> Result<ModelSpec, Failure> {
    let width = fields.bounded("hidden_size", 4096, MAX_WIDTH)?;
    let heads = fields.size("num_attention_heads", 32)?;
    let stated = fields.raw("num_key_value_heads").is_some();
    let kv_default = relative.kv_heads.filter(|_| !stated).unwrap_or(heads);
    let kv_heads = fields.size("num_key_value_heads", kv_default)?;
    divides(fields, ("num_key_value_heads", kv_heads), ("num_attention_heads", heads))?;
    let is_llama = relative.class_prefix == "Llama";
    if is_llama || fields.raw("head_dim").is_none_or(Value::is_null) {
        divides(fields, ("num_attention_heads", heads), ("hidden_size", width))?;
    }
    let head_width = fields.size("head_dim", width / heads)?;
    if head_width % 2 != 0 || (heads * head_width) as u64 > MAX_WIDTH {
        let problem = format!(
            "{head_width} will not do; it must be even, and all heads at most {MAX_WIDTH} wide"
        );
        return Err(fields.error("head_dim", problem));
    }
    let vocab = fields.size("vocab_size", relative.vocab)?;
    let layers = fields.bounded("num_hidden_layers", 32, MAX_LAYERS)?;
    let positions = fields.size("max_position_embeddings", relative.positions)?;
    let rotary = rotary::read(fields, head_width, positions)?;
    let attention_bias = is_llama && fields.flag("attention_bias", false)?;
    Ok(ModelSpec {
        vocab,
        width,
        layers,
        heads,
        head_width,
        mlp_width: fields.bounded("intermediate_size", relative.mlp_width, MAX_WIDTH)?,
        positions: rotary.positions.min(window(fields, relative, layers)?.unwrap_or(i64::MAX)),
        activation: activation(fields, "hidden_act", Activation::Silu)?,
        norm_eps: fields.number("rms_norm_eps", 1e-6)?,
        tied: fields.flag("tie_word_embeddings", false)?,
        init_std: fields.number("initializer_range", 0.02)?,
        attention_dropout: fields.dropout("attention_dropout", 0.0)?,
        end_tokens: end_tokens(fields, relative.end_token, vocab)?,
        family: Family::Llama(Llama {
            class_prefix: relative.class_prefix.into(),
            kv_heads,
            qkv_bias: attention_bias || relative.class_prefix == "Qwen2",
            output_bias: attention_bias,
            mlp_bias: is_llama && fields.flag("mlp_bias", false)?,
            padding_token: padding_token(fields, vocab)?,
            rotary_frequencies: rotary.frequencies,
            rotary_factor: rotary.factor,
        }),
    })
}

fn divides(fields: &Fields, part: (&str, i64), whole: (&str, i64)) -> Result<(), Failure> {
    if whole.1 % part.1 == 0 {
        return Ok(());
    }
    let problem =
        format!("{} does not divide {} ({}); change one of them", part.1, whole.0, whole.1);
    Err(fields.error(part.0, problem))
}

/// The sliding window's size, if any. It equals full attention while no sequence is longer.
fn window(fields: &mut Fields, relative: &Relative, layers: i64) -> Result<Option<i64>, Failure> {
    let slides = match relative.class_prefix {
        "Mistral" => true,
        "Qwen2" => {
            let full = fields.optional("max_window_layers", |it| value::count(it, 0, u64::MAX))?;
            let listed = fields.raw("layer_types").and_then(Value::as_array).cloned();
            let some_layer = match listed {
                Some(mut kinds) => {
                    // An override of the layer count must leave a list that `transformers` accepts.
                    kinds.resize(layers as usize, kinds.last().cloned().unwrap_or_default());
                    fields.json.insert("layer_types".into(), json!(kinds));
                    kinds.iter().any(|kind| kind != "full_attention")
                }
                None => full.unwrap_or(28) < layers as u64,
            };
            fields.flag("use_sliding_window", false)? && some_layer
        }
        _ => return Ok(None),
    };
    if fields.raw("sliding_window").is_some_and(Value::is_null) || !slides {
        return Ok(None);
    }
    let (window, seq_len) =
        (fields.size("sliding_window", 4096)?, i64::from(fields.config.seq_len()));
    if window < seq_len {
        let problem = format!(
            "a window ({window}) shorter than data.seq_len ({seq_len}) is not implemented; \
             set data.seq_len to {window} or less"
        );
        return Err(fields.error("sliding_window", problem));
    }
    Ok(Some(window))
}

fn activation(fields: &mut Fields, key: &str, default: Activation) -> Result<Activation, Failure> {
    const NAMES: [(&str, Activation); 10] = [
        ("gelu", Activation::Gelu),
        ("gelu_python", Activation::Gelu),
        ("gelu_new", Activation::GeluTanh),
        ("gelu_fast", Activation::GeluTanh),
        ("gelu_accurate", Activation::GeluTanh),
        ("gelu_pytorch_tanh", Activation::GeluTanh),
        ("gelu_python_tanh", Activation::GeluTanh),
        ("relu", Activation::Relu),
        ("silu", Activation::Silu),
        ("swish", Activation::Silu),
    ];
    let name = fields.optional(key, |given| value::choice(given, &NAMES.map(|(name, _)| name)))?;
    Ok(NAMES.iter().find(|(known, _)| Some(*known) == name).map_or(default, |(_, it)| *it))
}

/// The end tokens that lie within the vocabulary. A reduced vocabulary often excludes the default.
fn end_tokens(fields: &mut Fields, default: Option<i64>, vocab: i64) -> Result<Vec<i64>, Failure> {
    let given = match fields.raw("eos_token_id").cloned().unwrap_or(json!(default)) {
        Value::Null => Vec::new(),
        Value::Array(tokens) => tokens,
        token => vec![token],
    };
    let tokens: Result<Vec<_>, _> = given.iter().map(value::number).collect();
    let tokens = tokens.map_err(|problem| fields.error("eos_token_id", problem))?;
    Ok(tokens.iter().map(|token| *token as i64).filter(|it| (0..vocab).contains(it)).collect())
}

fn padding_token(fields: &mut Fields, vocab: i64) -> Result<Option<i64>, Failure> {
    let token = fields.optional("pad_token_id", |given| match value::number(given)? {
        token if token.fract() == 0.0 && (-vocab..vocab).contains(&(token as i64)) => {
            Ok(token as i64)
        }
        token => Err(format!("{token} is not in the vocabulary of {vocab}; set it to \"null\"")),
    })?;
    // As in `nn.Embedding`, a negative index counts from the end.
    Ok(token.map(|token| token.rem_euclid(vocab)))
}

//! The architectures of the Llama family, with the defaults of `transformers`.

use serde_json::{Value, json};

use super::common::{MAX_LAYERS, MAX_WIDTH, activation, divides, end_tokens};
use super::fields::Fields;
use super::rotary;
use crate::config::value;
use crate::engine::data::{Family, Llama, LlamaBlock, ModelSpec, Rotary};
use crate::engine::nn::Activation;
use crate::error::Failure;

/// The defaults that differ between the members of the family.
#[derive(Clone, Copy)]
pub struct Relative {
    pub model_type: &'static str,
    pub class_prefix: &'static str,
    vocab: i64,
    width: i64,
    layers: i64,
    heads: i64,
    kv_heads: Option<i64>,
    head_width: Option<i64>,
    mlp_width: i64,
    positions: i64,
    theta: f64,
    tied: bool,
    end_token: Option<i64>,
    padding_token: Option<i64>,
}

#[rustfmt::skip]
const LLAMA: Relative = Relative {
    model_type: "llama", class_prefix: "Llama", vocab: 32000, width: 4096, layers: 32, heads: 32, kv_heads: None,
    head_width: None, mlp_width: 11008, positions: 2048, theta: 1e4, tied: false, end_token: Some(2), padding_token: None,
};

#[rustfmt::skip]
const QWEN: Relative = Relative { vocab: 151936, mlp_width: 22016, kv_heads: Some(32), positions: 32768, end_token: None, ..LLAMA };

#[rustfmt::skip]
pub const RELATIVES: [Relative; 6] = [
    LLAMA,
    Relative { model_type: "mistral", class_prefix: "Mistral", mlp_width: 14336, kv_heads: Some(8), positions: 131072, ..LLAMA },
    Relative { model_type: "qwen2", class_prefix: "Qwen2", ..QWEN },
    Relative { model_type: "qwen3", class_prefix: "Qwen3", head_width: Some(128), ..QWEN },
    Relative {
        model_type: "smollm3", class_prefix: "SmolLM3", vocab: 128256, width: 2048, layers: 36, heads: 16, kv_heads: Some(4),
        positions: 32768, theta: 2e6, tied: true, end_token: Some(128001), padding_token: Some(128004), ..LLAMA
    },
    Relative {
        model_type: "gemma3_text", class_prefix: "Gemma3", vocab: 262208, width: 2304, layers: 26, heads: 8, kv_heads: Some(4),
        head_width: Some(256), mlp_width: 9216, positions: 131072, tied: true, end_token: Some(1), padding_token: Some(0), ..LLAMA
    },
];

pub fn spec(fields: &mut Fields, relative: &Relative) -> Result<ModelSpec, Failure> {
    let is = |types: &[&str]| types.contains(&relative.model_type);
    let is_gemma = is(&["gemma3_text"]);
    let width = fields.bounded("hidden_size", relative.width, MAX_WIDTH)?;
    let (heads, kv_heads, head_width) = heads(fields, relative, width)?;
    let vocab = fields.size("vocab_size", relative.vocab)?;
    let layers = fields.bounded("num_hidden_layers", relative.layers, MAX_LAYERS)?;
    let positions = fields.size("max_position_embeddings", relative.positions)?;
    let attention_bias = !is(&["mistral", "qwen2"]) && fields.flag("attention_bias", false)?;
    let (tables, activation, scale_width, logit_cap) = if is_gemma {
        fields.refuse("use_bidirectional_attention", "bidirectional attention")?;
        fields.refuse("attn_logit_softcapping", "capping the scores of attention")?;
        (
            Vec::from(rotary::read_pair(fields, head_width, positions)?),
            activation(fields, "hidden_activation", Activation::GeluTanh)?,
            fields.size("query_pre_attn_scalar", 256)?,
            Some(fields.number("final_logit_softcapping", 0.0)?).filter(|&cap| cap > 0.0),
        )
    } else {
        let table = rotary::read(fields, head_width, positions, relative.theta)?;
        (vec![table], activation(fields, "hidden_act", Activation::Silu)?, head_width, None)
    };
    Ok(ModelSpec {
        vocab,
        width,
        layers,
        heads,
        head_width,
        mlp_width: fields.bounded("intermediate_size", relative.mlp_width, MAX_WIDTH)?,
        positions: tables[0].positions,
        activation,
        norm_eps: fields.number("rms_norm_eps", 1e-6)?,
        tied: fields.flag("tie_word_embeddings", relative.tied)?,
        init_std: fields.number("initializer_range", 0.02)?,
        attention_dropout: fields.dropout("attention_dropout", 0.0)?,
        end_tokens: end_tokens(fields, relative.end_token, vocab)?,
        family: Family::Llama(Llama {
            class_prefix: relative.class_prefix.into(),
            is_gemma,
            norms_heads: is_gemma || is(&["qwen3"]),
            attention_scale: (scale_width as f64).sqrt().recip(),
            logit_cap,
            kv_heads,
            qkv_bias: attention_bias || is(&["qwen2"]),
            output_bias: attention_bias,
            mlp_bias: is(&["llama", "smollm3"]) && fields.flag("mlp_bias", false)?,
            padding_token: padding_token(fields, relative.padding_token, vocab)?,
            rotaries: tables
                .into_iter()
                .map(|it| Rotary { frequencies: it.frequencies, factor: it.factor })
                .collect(),
            blocks: blocks(fields, relative.model_type, layers as usize)?,
        }),
        lora: None,
    })
}

/// The numbers of heads of queries and of keys, and their width.
fn heads(fields: &mut Fields, relative: &Relative, width: i64) -> Result<(i64, i64, i64), Failure> {
    let heads = fields.size("num_attention_heads", relative.heads)?;
    let stated = fields.raw("num_key_value_heads").is_some();
    let kv_default = relative.kv_heads.filter(|_| !stated).unwrap_or(heads);
    let kv_heads = fields.size("num_key_value_heads", kv_default)?;
    divides(fields, ("num_key_value_heads", kv_heads), ("num_attention_heads", heads))?;
    let is_derived =
        relative.head_width.is_none() && fields.raw("head_dim").is_none_or(Value::is_null);
    if is_derived || matches!(relative.model_type, "llama" | "gemma3_text") {
        divides(fields, ("num_attention_heads", heads), ("hidden_size", width))?;
    }
    let head_width = fields.size("head_dim", relative.head_width.unwrap_or(width / heads))?;
    if head_width % 2 != 0 || (heads * head_width) as u64 > MAX_WIDTH {
        let problem = format!(
            "{head_width} will not do; it must be even, and all heads at most {MAX_WIDTH} wide"
        );
        return Err(fields.error("head_dim", problem));
    }
    Ok((heads, kv_heads, head_width))
}

/// Which blocks have a sliding window, and which rotary table each takes.
fn blocks(
    fields: &mut Fields,
    model_type: &str,
    layers: usize,
) -> Result<Vec<LlamaBlock>, Failure> {
    if model_type == "llama" {
        return Ok(vec![LlamaBlock { window: None, rotary: Some(0) }; layers]);
    }
    let but_every = |period: i64| (1..=layers).map(|it| it as i64 % period != 0).collect();
    let is_on = matches!(model_type, "mistral" | "gemma3_text")
        || fields.flag("use_sliding_window", false)?;
    let mut rotates = vec![true; layers];
    let mut slides: Vec<bool> = match model_type {
        "mistral" => vec![true; layers],
        "gemma3_text" => but_every(fields.size("sliding_window_pattern", 6)?),
        "smollm3" => {
            let usual = but_every(fields.size("no_rope_layer_interval", 4)?);
            let listed =
                by_layer(fields, "no_rope_layers", layers, |it| Ok(value::count(it, 0, 1)? == 1))?;
            rotates = listed.unwrap_or(usual);
            rotates.iter().map(|rotates| is_on && !rotates).collect()
        }
        _ => {
            let full = fields.optional("max_window_layers", |it| value::count(it, 0, u64::MAX))?;
            (0..layers as u64).map(|layer| layer >= full.unwrap_or(28)).collect()
        }
    };
    if model_type != "mistral" {
        let kinds = ["full_attention", "sliding_attention"];
        let listed = by_layer(fields, "layer_types", layers, |it| {
            Ok(value::choice(it, &kinds)? == kinds[1])
        })?;
        slides = listed.unwrap_or(slides);
    }
    // SmolLM3 has no window by default, and follows its `layer_types` even with the switch off.
    let has_window = match fields.raw("sliding_window") {
        Some(size) => !size.is_null() && (is_on || model_type == "smollm3"),
        None => is_on && model_type != "smollm3",
    };
    let window = has_window.then(|| fields.size("sliding_window", 4096)).transpose()?;
    let block = |(slides, rotates): (bool, bool)| LlamaBlock {
        window: window.filter(|_| slides),
        rotary: rotates.then_some(usize::from(slides && model_type == "gemma3_text")),
    };
    Ok(slides.into_iter().zip(rotates).map(block).collect())
}

/// A list with an item for each layer. If the number of layers is overridden, the list is made to
/// fit, since `transformers` would refuse the export.
fn by_layer(
    fields: &mut Fields,
    key: &str,
    layers: usize,
    parse: impl Fn(&Value) -> Result<bool, String>,
) -> Result<Option<Vec<bool>>, Failure> {
    let Some(listed) = fields.raw(key).and_then(Value::as_array).filter(|it| !it.is_empty()) else {
        return Ok(None);
    };
    let fitted: Vec<_> = listed.iter().cycle().take(layers).cloned().collect();
    let parsed: Result<_, _> = fitted.iter().map(parse).collect();
    fields.json.insert(key.into(), json!(fitted));
    parsed.map(Some).map_err(|problem| fields.error(key, problem))
}

fn padding_token(
    fields: &mut Fields,
    usual: Option<i64>,
    vocab: i64,
) -> Result<Option<i64>, Failure> {
    if fields.raw("pad_token_id").is_none() {
        let token = usual.filter(|&token| token < vocab);
        // `transformers` would take its default for the export, and fail on it.
        fields.json.extend((token != usual).then(|| ("pad_token_id".into(), Value::Null)));
        return Ok(token);
    }
    let token = fields.optional("pad_token_id", |given| match value::number(given)? {
        token if token.fract() == 0.0 && (-vocab..vocab).contains(&(token as i64)) => {
            Ok(token as i64)
        }
        token => Err(format!("{token} is not in the vocabulary of {vocab}; set it to \"null\"")),
    })?;
    // As in `nn.Embedding`, a negative index counts from the end.
    Ok(token.map(|token| token.rem_euclid(vocab)))
}

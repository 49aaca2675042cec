//! The settings of config.json that all families of models have.

use serde_json::{Value, json};

use super::fields::Fields;
use crate::config::value;
use crate::engine::nn::Activation;
use crate::error::Failure;

pub const MAX_LAYERS: u64 = 10_000;
pub const MAX_WIDTH: u64 = 1 << 20;

pub fn divides(fields: &Fields, part: (&str, i64), whole: (&str, i64)) -> Result<(), Failure> {
    if whole.1 % part.1 == 0 {
        return Ok(());
    }
    let problem =
        format!("{} does not divide {} ({}); change one of them", part.1, whole.0, whole.1);
    Err(fields.error(part.0, problem))
}

pub fn activation(
    fields: &mut Fields,
    key: &str,
    default: Activation,
) -> Result<Activation, Failure> {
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
pub fn end_tokens(
    fields: &mut Fields,
    default: Option<i64>,
    vocab: i64,
) -> Result<Vec<i64>, Failure> {
    let given = match fields.raw("eos_token_id").cloned().unwrap_or(json!(default)) {
        Value::Null => Vec::new(),
        Value::Array(tokens) => tokens,
        token => vec![token],
    };
    let tokens: Result<Vec<_>, _> = given.iter().map(value::number).collect();
    let tokens = tokens.map_err(|problem| fields.error("eos_token_id", problem))?;
    Ok(tokens.iter().map(|token| *token as i64).filter(|it| (0..vocab).contains(it)).collect())
}

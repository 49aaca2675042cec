//! Rotary frequencies under each scaling, in the float widths that `transformers` uses.

use std::f64::consts::TAU;

use serde_json::{Map, Value, json};

use super::fields::{Fields, unknown_key};
use crate::config::value;
use crate::error::Failure;

const SCALINGS: [&str; 6] = ["default", "linear", "dynamic", "llama3", "yarn", "longrope"];
const ORIGINAL: &str = "original_max_position_embeddings";
#[rustfmt::skip]
const PARAMETERS: [&str; 16] = [
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL,
    "attention_factor", "beta_fast", "beta_slow", "short_factor", "long_factor",
    "low_freq_factor", "high_freq_factor", "mscale", "mscale_all_dim", "truncate",
];

/// A rotary table under its scaling.
pub struct Scaled {
    pub frequencies: Vec<f32>,
    pub factor: f64,
    /// The number of positions for which these frequencies are valid.
    pub positions: i64,
}

/// A parameter's name and what is wrong with it.
type Fault = (&'static str, String);

struct Parameters(Map<String, Value>);

impl Parameters {
    fn optional(&self, key: &'static str) -> Result<Option<f64>, Fault> {
        let given = self.0.get(key).filter(|given| !given.is_null());
        given.map(value::non_negative).transpose().map_err(|problem| (key, problem))
    }

    /// Reads a positive parameter, treating 0 as not set.
    fn positive(&self, key: &'static str) -> Result<Option<f64>, Fault> {
        Ok(self.optional(key)?.filter(|number| *number > 0.0))
    }

    fn required(&self, key: &'static str) -> Result<f64, Fault> {
        self.positive(key)?.ok_or((key, "is missing; set it to a positive number".into()))
    }
}

pub fn read(
    fields: &mut Fields,
    head_width: i64,
    positions: i64,
    theta: f64,
) -> Result<Scaled, Failure> {
    let (table, parameters) = gather(fields, positions, theta)?;
    compute(fields, table, &parameters, head_width, positions)
}

/// Gemma has one table for its blocks with full attention, and then one for those with a window.
pub fn read_pair(
    fields: &mut Fields,
    head_width: i64,
    positions: i64,
) -> Result<[Scaled; 2], Failure> {
    let mut read = |kind: &str, scaling: Option<&str>, theta: &str, usual: f64| {
        let mut table_at =
            |key: &str| fields.raw(key).and_then(Value::as_object).cloned().unwrap_or_default();
        let own = table_at("rope_parameters").get(kind).and_then(Value::as_object).cloned();
        let mut table = own.unwrap_or_default();
        table.extend(scaling.map(table_at).unwrap_or_default());
        table.entry("rope_theta").or_insert(fields.number(theta, usual)?.into());
        let name = format!("rope_parameters.{kind}");
        compute(fields, &name, &completed(table, positions), head_width, positions)
    };
    let full = read("full_attention", Some("rope_scaling"), "rope_theta", 1e6)?;
    Ok([full, read("sliding_attention", None, "rope_local_base_freq", 1e4)?])
}

fn completed(mut table: Map<String, Value>, positions: i64) -> Parameters {
    let kind = table.remove("type").unwrap_or(json!("default"));
    table.entry("rope_type").or_insert(kind);
    table.entry(ORIGINAL).or_insert(json!(positions));
    Parameters(table)
}

fn compute(
    fields: &mut Fields,
    table: &str,
    parameters: &Parameters,
    head_width: i64,
    positions: i64,
) -> Result<Scaled, Failure> {
    let rotary = scale(parameters, head_width as usize, positions, fields.config.seq_len().into());
    let rotary = rotary.map_err(|(key, problem)| match fields.raw(key) {
        Some(_) => fields.error(key, problem),
        None => fields.error(&format!("{table}.{key}"), problem),
    })?;
    if !rotary.frequencies.iter().all(|it| it.is_finite()) || !rotary.factor.is_finite() {
        return Err(fields.error(table, "gives frequencies that are not finite; check its values"));
    }
    Ok(rotary)
}

/// Joins the old spelling (`rope_scaling`, `rope_theta`) and the new (`rope_parameters`). An
/// override in either wins, and is written back so that an export means the same.
fn gather(
    fields: &mut Fields,
    positions: i64,
    usual_theta: f64,
) -> Result<(&'static str, Parameters), Failure> {
    let mut table_at = |key| match fields.raw(key).cloned() {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(given) => value::table(&given).map_err(|problem| fields.error(key, problem)),
    };
    let (old, new) = (table_at("rope_scaling")?, table_at("rope_parameters")?);
    let mut name = if old.is_empty() { "rope_parameters" } else { "rope_scaling" };
    let mut table = if old.is_empty() { new.clone() } else { old };
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(given) = fields.config.model.config.get(key) else { continue };
        name = key;
        let theta = table.get("rope_theta").or(new.get("rope_theta")).cloned();
        match given.as_object() {
            None => table.clear(),
            Some(given) => {
                if let Some((unknown, remedy)) = unknown_key(given, &PARAMETERS) {
                    return Err(
                        fields.error(&format!("{key}.{unknown}"), format!("unknown key; {remedy}"))
                    );
                }
                if given.contains_key("type") {
                    table.remove("rope_type");
                }
                table.extend(given.clone());
            }
        }
        if let Some(theta) = theta {
            table.entry("rope_theta").or_insert(theta);
        }
    }
    for key in ["rope_theta", "partial_rotary_factor", ORIGINAL] {
        if let Some(given) = fields.raw(key).cloned().filter(|given| !given.is_null())
            && (key == ORIGINAL || fields.is_overridden(key) || !table.contains_key(key))
        {
            table.insert(key.into(), given);
        }
    }
    table.entry("rope_theta").or_insert(json!(usual_theta));
    let kind = table.remove("type").unwrap_or(json!("default"));
    table.entry("rope_type").or_insert(kind);
    if fields.config.model.config.keys().any(|key| key.starts_with("rope_")) {
        fields.take("rope_scaling");
        fields.json.insert("rope_theta".into(), table["rope_theta"].clone());
        fields.json.insert("rope_parameters".into(), json!(table));
    }
    Ok((name, completed(table, positions)))
}

fn scale(given: &Parameters, width: usize, positions: i64, seq_len: i64) -> Result<Scaled, Fault> {
    if given.optional("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        let problem = "partial rotary embeddings are not implemented; use a model without them";
        return Err(("partial_rotary_factor", problem.into()));
    }
    let theta = given.required("rope_theta")?;
    let periods = (0..width / 2).map(|pair| (theta as f32).powf((2 * pair) as f32 / width as f32));
    let periods: Vec<_> = periods.collect();
    let frequencies = periods.iter().map(|period| 1.0 / period).collect();
    let mut rotary = Scaled { frequencies, factor: 1.0, positions };
    match value::choice(&given.0["rope_type"], &SCALINGS).map_err(|why| ("rope_type", why))? {
        "linear" => {
            let factor = given.required("factor")?;
            rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
            rotary.positions = positions.max((positions as f64 * factor).min(1e9) as i64);
        }
        "llama3" => llama3(given, &mut rotary)?,
        "yarn" => yarn(given, theta, &periods, &mut rotary)?,
        "longrope" => longrope(given, &periods, seq_len, &mut rotary)?,
        // "dynamic" scales only beyond the model's positions, so here it equals "default".
        _ => {}
    }
    Ok(rotary)
}

fn llama3(given: &Parameters, rotary: &mut Scaled) -> Result<(), Fault> {
    let (factor, original) = (given.required("factor")? as f32, given.required(ORIGINAL)? as f32);
    let low = given.required("low_freq_factor")? as f32;
    let high = given.required("high_freq_factor")? as f32;
    for frequency in &mut rotary.frequencies {
        let wavelength = TAU as f32 / *frequency;
        if wavelength > original / low {
            *frequency /= factor;
        } else if wavelength >= original / high {
            let smooth = (original / wavelength - low) / (high - low);
            *frequency = (1.0 - smooth) * *frequency / factor + smooth * *frequency;
        }
    }
    Ok(())
}

fn yarn(given: &Parameters, theta: f64, periods: &[f32], rotary: &mut Scaled) -> Result<(), Fault> {
    let original = given.required(ORIGINAL)?;
    let factor = given.positive("factor")?.unwrap_or(rotary.positions as f64 / original);
    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weights = given.positive("mscale")?.zip(given.positive("mscale_all_dim")?);
    let usual = weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
    rotary.factor = given.optional("attention_factor")?.unwrap_or(usual);
    rotary.positions = rotary.positions.max((original * factor).min(1e9) as i64);

    // `pair_turning` finds the channel pair that rotates `turns` times over the original positions.
    let pairs = periods.len() as f64;
    let pair_turning = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
    let mut low = pair_turning(given.positive("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_turning(given.positive("beta_slow")?.unwrap_or(1.0));
    if given.0.get("truncate").map_or(Ok(true), value::flag).map_err(|why| ("truncate", why))? {
        (low, high) = (low.floor(), high.ceil());
    }
    (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
    let span = if low == high { 0.001 } else { high - low };
    for (pair, (frequency, period)) in rotary.frequencies.iter_mut().zip(periods).enumerate() {
        let stretched = ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
        *frequency = stretched / (factor as f32 * period) + *frequency * (1.0 - stretched);
    }
    Ok(())
}

/// LongRoPE has one set of frequencies for short sequences and one for long; `seq_len` chooses.
fn longrope(
    given: &Parameters,
    periods: &[f32],
    seq_len: i64,
    rotary: &mut Scaled,
) -> Result<(), Fault> {
    let original = given.required(ORIGINAL)?;
    let factor = given.positive("factor")?.unwrap_or(rotary.positions as f64 / original);
    let usual = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
    rotary.factor = given.optional("attention_factor")?.unwrap_or(usual);
    let key = if seq_len as f64 > original { "long_factor" } else { "short_factor" };
    if key == "short_factor" {
        rotary.positions = rotary.positions.min(original as i64);
    }
    let stretches = given.0.get(key).and_then(Value::as_array);
    let stretches = stretches.filter(|list| list.len() == periods.len());
    let stretches = stretches.ok_or((key, format!("must list {} numbers", periods.len())))?;
    for ((frequency, period), stretch) in rotary.frequencies.iter_mut().zip(periods).zip(stretches)
    {
        *frequency = 1.0 / (value::number(stretch).map_err(|why| (key, why))? as f32 * period);
    }
    Ok(())
}

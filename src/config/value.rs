//! Checks one value, which may be bare or in quotes. Each error message ends with its remedy.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::HookKind;
use super::keys::{self, Kind};

/// A value as a message quotes it.
pub fn quoted(value: &Value) -> String {
    let text = value.to_string();
    if text.chars().count() > 60 { text.chars().take(59).chain(['…']).collect() } else { text }
}

pub fn flag(value: &Value) -> Result<bool, String> {
    let spelt = value.as_str().and_then(|text| text.to_lowercase().parse().ok());
    value.as_bool().or(spelt).ok_or_else(|| format!("{} is not true or false", quoted(value)))
}

/// Any finite number, bare or in quotes.
pub fn number(value: &Value) -> Result<f64, String> {
    let spelt = value.as_str().and_then(|text| text.parse().ok());
    let number = value.as_f64().or(spelt).filter(|number| number.is_finite());
    number.ok_or_else(|| format!("{} is not a number; write one like 0.5 or 3e-4", quoted(value)))
}

/// A whole number. Only a bare one may be a float, such as `1e3`: `"1.000"` could mean a thousand.
pub fn count(value: &Value, least: u64, most: u64) -> Result<u64, String> {
    let float = value.as_f64().filter(|it| it.fract() == 0.0 && (0.0..9e15).contains(it));
    let whole = value.as_u64().or(float.map(|it| it as u64));
    let whole = whole.or_else(|| value.as_str()?.parse().ok());
    whole.filter(|whole| (least..=most).contains(whole)).ok_or_else(|| {
        format!("{} will not do; write a whole number from {least} to {most}", quoted(value))
    })
}

pub fn non_negative(value: &Value) -> Result<f64, String> {
    let number = number(value)?;
    if number < 0.0 { Err(format!("{number} is negative; write 0 or more")) } else { Ok(number) }
}

pub fn fraction(value: &Value) -> Result<f64, String> {
    match number(value)? {
        number @ 0.0..1.0 => Ok(number),
        number => Err(format!("{number} is out of range; write at least 0 and less than 1")),
    }
}

pub fn text(value: &Value) -> Result<&str, String> {
    match value.as_str() {
        Some(text) if text.trim().is_empty() => Err("is empty; fill it in or remove it".into()),
        Some(text) => Ok(text),
        None => Err(format!("{} is not text; write it in quotes", quoted(value))),
    }
}

pub fn choice(value: &Value, choices: &[&'static str]) -> Result<&'static str, String> {
    let word = value.as_str().unwrap_or_default();
    choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(word)).ok_or_else(|| {
        format!("{} is not supported; choose from {}", quoted(value), choices.join(", "))
    })
}

pub fn table(value: &Value) -> Result<Map<String, Value>, String> {
    let problem = || format!("{} is not a table; write keys under it", quoted(value));
    value.as_object().cloned().ok_or_else(problem)
}

/// An absolute path, with `~` expanded.
pub fn path(text: &str, base: &Path) -> PathBuf {
    let in_home = Path::new(text).strip_prefix("~").ok().zip(std::env::home_dir());
    let path = in_home.map_or_else(|| base.join(text), |(rest, home)| home.join(rest));
    path.components().collect()
}

/// Checks `value` and gives its one spelling. Paths are relative to `base`.
pub fn normalise(kind: Kind, value: &Value, base: &Path) -> Result<Value, String> {
    let absolute = |text| match path(text, base).to_str() {
        Some(path) => Ok(json!(path)),
        None => Err("lies in a folder whose name is not UTF-8; rename that folder".to_owned()),
    };
    Ok(match kind {
        Kind::Flag => json!(flag(value)?),
        Kind::Count(least, most) => json!(count(value, least, most)?),
        Kind::Number => json!(non_negative(value)?),
        Kind::Fraction => json!(fraction(value)?),
        Kind::Betas => match &items(value)[..] {
            [first, second] => json!([fraction(first)?, fraction(second)?]),
            _ => return Err(format!("{} is not a pair; write [0.9, 0.999]", quoted(value))),
        },
        Kind::Choice(choices) => json!(choice(value, choices)?),
        Kind::Text => json!(text(value)?),
        Kind::Path => absolute(text(value)?)?,
        Kind::Source => match text(value)? {
            id if is_hub_id(id) && !base.join(id).exists() => json!(id),
            folder => absolute(folder)?,
        },
        Kind::Tokenizer => match choice(value, &["model", "bytes"]) {
            Ok(word) => json!(word),
            Err(_) => absolute(text(value)?)?,
        },
        Kind::List => {
            let trimmed = |item| Ok(json!(text(item)?.trim()));
            items(value).iter().map(trimmed).collect::<Result<_, String>>()?
        }
        Kind::Hooks => items(value).iter().map(hook).collect::<Result<_, _>>()?,
        Kind::Table => table(value)?.into(),
    })
}

/// The items of a list, also as a shell leaves it after removing quotes: `[a, b]` or `a,b`.
fn items(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.clone(),
        Value::String(text) => {
            let parts = text.trim().trim_matches(['[', ']']).split(',').map(str::trim);
            parts.filter(|part| !part.is_empty()).map(Value::from).collect()
        }
        other => vec![other.clone()],
    }
}

fn hook(value: &Value) -> Result<Value, String> {
    let entry = text(value)?;
    let (kind, pattern) = entry.split_once(':').unwrap_or((entry, ""));
    let kinds = HookKind::user_names();
    let known = choice(&json!(kind), &kinds).map_err(|problem| {
        keys::nearest(kind, kinds)
            .map_or(problem, |near| format!("{kind:?} is no kind of hook; did you mean {near:?}?"))
    })?;
    if !entry.contains(':') {
        return Err(format!("{entry:?} has no pattern; for every module write \"{known}:**\""));
    }
    Ok(json!(format!("{known}:{}", pattern.trim())))
}

fn is_hub_id(text: &str) -> bool {
    let name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split('/').count() <= 2 && text.split('/').all(name)
}

/// The multiples of `unit` nearest to `size`, as in `252 or 266`.
pub fn nearest_multiples(size: u64, unit: u64) -> String {
    let (below, above) = (size / unit * unit, size.next_multiple_of(unit));
    if below == 0 { above.to_string() } else { format!("{below} or {above}") }
}

//! config.json with `[model.config]` laid over it, read so that errors point at the right file.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::config::{self, Config, text, value};
use crate::error::{Failure, bad_line};

/// Keys that `transformers` knows and that do not bear on training.
const INERT: &[&str] = &[
    "architectures",
    "bos_token_id",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "n_ctx",
    "pad_token_id",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
];

pub struct Fields<'a> {
    pub config: &'a Config,
    file: Option<(PathBuf, String)>,
    pub json: Map<String, Value>,
    /// Keys that were in the file or have been asked for.
    known: BTreeSet<String>,
}

impl<'a> Fields<'a> {
    pub fn empty(config: &'a Config) -> Self {
        Self { config, file: None, json: config.model.config.clone(), known: BTreeSet::new() }
    }

    pub fn read(path: &Path, config: &'a Config) -> Result<Self, Failure> {
        let text = text::read(path, text::CONFIG_BYTES)?;
        let mut json = read_object(path, &text)?;
        let known = json.keys().cloned().collect();
        for (key, given) in &config.model.config {
            match (json.get_mut(key), given) {
                (Some(Value::Object(table)), Value::Object(given)) => table.extend(given.clone()),
                _ => drop(json.insert(key.clone(), given.clone())),
            }
        }
        Ok(Self { config, file: Some((path.into(), text)), json, known })
    }

    pub fn is_overridden(&self, key: &str) -> bool {
        self.config.model.config.contains_key(key)
    }

    /// An error about `key`, which may be a dotted path, that names the file in which it was set.
    pub fn error(&self, key: &str, problem: impl Display) -> Failure {
        let top = key.split('.').next().unwrap_or(key);
        let place = match &self.file {
            Some((path, text)) if !self.is_overridden(top) => {
                let line = text.find(&format!("\"{top}\""));
                let line = line.map(|at| format!(":{}", text::line_at(text.as_bytes(), at)));
                format!("{}{}: ", path.display(), line.unwrap_or_default())
            }
            _ => {
                let origin = |name: &str| self.config.origins.get(name);
                let origin = origin(&format!("model.config.{top}")).or(origin("model.config"));
                format!("{}: model.config.", origin.map_or("the config", String::as_str))
            }
        };
        Failure::usage(format!("{place}{key}: {problem}"))
    }

    /// The value as written, null included.
    pub fn raw(&mut self, key: &str) -> Option<&Value> {
        self.known.insert(key.into());
        self.json.get(key)
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.known.insert(key.into());
        self.json.shift_remove(key).filter(|value| !value.is_null())
    }

    /// Parses a value and stores it back as its proper type, since `transformers` refuses `"12"`.
    pub fn optional<T: Serialize>(
        &mut self,
        key: &str,
        parse: impl Fn(&Value) -> Result<T, String>,
    ) -> Result<Option<T>, Failure> {
        let Some(given) = self.raw(key).filter(|value| !value.is_null()) else { return Ok(None) };
        let parsed = parse(given).map_err(|problem| self.error(key, problem))?;
        self.json.insert(key.into(), json!(parsed));
        Ok(Some(parsed))
    }

    pub fn size(&mut self, key: &str, default: i64) -> Result<i64, Failure> {
        self.bounded(key, default, 1 << 24)
    }

    pub fn bounded(&mut self, key: &str, default: i64, most: u64) -> Result<i64, Failure> {
        let size = self.optional(key, |given| value::count(given, 1, most))?;
        Ok(size.map_or(default, |size| size as i64))
    }

    pub fn number(&mut self, key: &str, default: f64) -> Result<f64, Failure> {
        Ok(self.optional(key, value::non_negative)?.unwrap_or(default))
    }

    pub fn dropout(&mut self, key: &str, default: f64) -> Result<f64, Failure> {
        Ok(self.optional(key, value::fraction)?.unwrap_or(default))
    }

    pub fn flag(&mut self, key: &str, default: bool) -> Result<bool, Failure> {
        Ok(self.optional(key, value::flag)?.unwrap_or(default))
    }

    /// Refuses a setting that changes the maths, unless it is absent or switched off.
    pub fn refuse(&mut self, key: &str, feature: &str) -> Result<(), Failure> {
        let off = |given: &Value| {
            given.is_null() || *given == json!({}) || value::flag(given) == Ok(false)
        };
        if self.raw(key).is_none_or(off) {
            return Ok(());
        }
        Err(self.error(key, format!("{feature} is not implemented; use a model without it")))
    }

    /// Refuses a key of `[model.config]` that nothing has read, since it is probably a typo.
    pub fn refuse_unknown_overrides(&self, family: &str) -> Result<(), Failure> {
        let known: Vec<_> =
            self.known.iter().map(String::as_str).chain(INERT.iter().copied()).collect();
        unknown_key(&self.config.model.config, &known).map_or(Ok(()), |(key, remedy)| {
            Err(self.error(key, format!("is no setting of a {family} model; {remedy}")))
        })
    }
}

/// The first key of a table that is not known, and what to do about it.
pub fn unknown_key<'a>(table: &'a Map<String, Value>, known: &[&str]) -> Option<(&'a str, String)> {
    let key = table.keys().find(|key| !known.contains(&key.as_str()))?;
    let near = config::nearest(key, known.iter().copied());
    Some((key, near.map_or("remove it".into(), |near| format!("did you mean `{near}`?"))))
}

pub fn read_object(path: &Path, text: &str) -> Result<Map<String, Value>, Failure> {
    serde_json::from_str(text).map_err(|error| {
        let problem = format!("is not a JSON object ({error}); mend or replace it");
        bad_line(path, error.line() as u64, problem)
    })
}

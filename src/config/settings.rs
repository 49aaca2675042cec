//! The values that a file and `--set` give, each checked and with its origin.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};

use super::keys::{self, Kind};
use super::text::CONFIG_DEPTH;
use super::{DEFAULT, value};
use crate::error::Failure;

pub const COMMAND_LINE: &str = "--set";

#[derive(Debug, Default)]
pub struct Settings {
    /// The config's name, for errors that have no line.
    pub file: String,
    /// The config's folder.
    pub base: PathBuf,
    pub values: BTreeMap<&'static str, Value>,
    pub origins: BTreeMap<String, String>,
    /// The tables that were named, even if empty.
    pub tables: BTreeSet<String>,
    pub notes: Vec<String>,
}

pub fn refusal(origin: &str, key: &str, problem: impl Display) -> Failure {
    Failure::usage(format!("{origin}: {key}: {problem}"))
}

impl Settings {
    /// `file` is the name that messages use; paths in `text` are relative to `base`.
    pub fn parse(text: &str, file: &str, base: &Path) -> Result<Self, Failure> {
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line = |offset| line_ends.partition_point(|end| *end < offset) + 1;
        let document = DeTable::parse(text).map_err(|error| {
            let line = line(error.span().map_or(0, |span| span.start));
            syntax_error(text, file, line, error.message())
        })?;
        let mut settings = Self { file: file.into(), base: base.into(), ..Self::default() };
        settings.read_table("", document.get_ref(), base, &|at| format!("{file}:{}", line(at)))?;
        Ok(settings)
    }

    fn read_table(
        &mut self,
        prefix: &str,
        table: &DeTable,
        base: &Path,
        origin_at: &dyn Fn(usize) -> String,
    ) -> Result<(), Failure> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        for (key, item) in entries {
            let name = format!("{prefix}{}", key.get_ref());
            let origin = origin_at(key.span().start);
            let holds_keys = name == "model.config" || keys::tables().contains(&name.as_str());
            match item.get_ref() {
                DeValue::Table(inner) if holds_keys => {
                    self.read_table(&format!("{name}."), inner, base, origin_at)?;
                    self.tables.insert(name);
                }
                item => {
                    let value = to_json(item, 0).map_err(|why| refusal(&origin, &name, why))?;
                    self.put(&name, &value, &origin, base)?;
                }
            }
        }
        Ok(())
    }

    /// Applies one `table.key=value`, whose paths are relative to `base`.
    pub fn set(&mut self, assignment: &str, base: &Path) -> Result<(), Failure> {
        let Some((name, text)) = assignment.split_once('=') else {
            let remedy = "write table.key=value, as in train.steps=100";
            return Err(refusal(COMMAND_LINE, assignment, format!("has no `=`; {remedy}")));
        };
        let (name, text) = (name.trim(), text.trim());
        let is_text = keys::find(name).is_some_and(|key| {
            matches!(key.kind, Kind::Text | Kind::Path | Kind::Source | Kind::Tokenizer)
        });
        let value = parse_value(text).filter(|value| value.is_string() || !is_text);
        self.put(name, &value.unwrap_or_else(|| text.into()), COMMAND_LINE, base)
    }

    pub fn put(
        &mut self,
        name: &str,
        value: &Value,
        origin: &str,
        base: &Path,
    ) -> Result<(), Failure> {
        if let Some(path) = name.strip_prefix("model.config.") {
            return self.put_nested(path, value, origin);
        }
        let Some(key) = keys::find(name) else {
            let problem = match keys::KEYS.iter().find(|key| key.parts().0 == name) {
                Some(first) if !name.is_empty() => {
                    format!("is a table; set a key in it, such as `{}`", first.name)
                }
                _ => format!("unknown key; {}", keys::advice(name)),
            };
            return Err(refusal(origin, name, problem));
        };
        let value =
            value::normalise(key.kind, value, base).map_err(|why| refusal(origin, name, why))?;
        if let Value::Object(settings) = &value {
            return settings.iter().try_for_each(|(k, v)| self.put_nested(k, v, origin));
        }
        self.tables.insert(key.parts().0.into());
        self.origins.insert(name.into(), origin.into());
        self.values.insert(key.name, value);
        Ok(())
    }

    /// Sets a dotted path within `[model.config]`.
    fn put_nested(&mut self, path: &str, value: &Value, origin: &str) -> Result<(), Failure> {
        let parts: Vec<_> = path.split('.').collect();
        if parts.len() > CONFIG_DEPTH {
            return Err(refusal(origin, "model.config", too_deep()));
        }
        let mut slot = self.values.entry("model.config").or_default();
        for part in &parts {
            if !slot.is_object() {
                *slot = Map::new().into();
            }
            slot = &mut slot[*part];
        }
        // TOML has no null, and config.json often needs one.
        *slot = if value == "null" { Value::Null } else { value.clone() };
        self.origins.entry("model.config".into()).or_insert_with(|| origin.into());
        self.origins.insert(format!("model.config.{}", parts[0]), origin.into());
        Ok(())
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.values.get(name)?).ok()
    }

    /// Gives `name` this value unless it has one.
    pub fn fall_back(&mut self, name: &str, value: impl Into<Value>) -> Result<(), Failure> {
        if self.values.contains_key(name) {
            return Ok(());
        }
        self.put(name, &value.into(), DEFAULT, &self.base.clone())
    }

    pub fn origin(&self, name: &str) -> &str {
        self.origins.get(name).filter(|origin| *origin != DEFAULT).unwrap_or(&self.file)
    }

    pub fn error(&self, name: &str, problem: impl Display) -> Failure {
        refusal(self.origin(name), name, problem)
    }
}

pub fn parse_value(text: &str) -> Option<Value> {
    match text {
        // These are Python's spellings, which TOML does not have.
        "True" | "False" => Some((text == "True").into()),
        _ => to_json(DeValue::parse(text).ok()?.get_ref(), 0).ok(),
    }
}

pub fn too_deep() -> String {
    format!("is nested more than {CONFIG_DEPTH} levels deep; flatten it")
}

fn to_json(value: &DeValue, depth: usize) -> Result<Value, String> {
    if depth > CONFIG_DEPTH {
        return Err(too_deep());
    }
    let inner = |item: &toml::Spanned<DeValue>| to_json(item.get_ref(), depth + 1);
    Ok(match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Integer(whole) => i64::from_str_radix(whole.as_str(), whole.radix())
            .map_err(|_| "does not fit in 64 bits; write a smaller number")?
            .into(),
        DeValue::Float(number) => value::number(&number.as_str().into())?.into(),
        DeValue::Datetime(date) => date.to_string().into(),
        DeValue::Array(items) => items.iter().map(inner).collect::<Result<_, _>>()?,
        DeValue::Table(table) => table
            .iter()
            .map(|(key, item)| Ok((key.get_ref().to_string(), inner(item)?)))
            .collect::<Result<_, String>>()?,
    })
}

fn syntax_error(text: &str, file: &str, line: usize, message: &str) -> Failure {
    let source = text.lines().nth(line - 1).unwrap_or_default().trim();
    let remedy = if text.trim_start().starts_with('{') {
        "this looks like JSON; a DeepSpeed config is named in train.toml, as deepspeed = \"FILE\""
    } else if message.contains("duplicate") {
        "keep only one of the two"
    } else if source.contains(['“', '”', '‘', '’']) {
        "use straight quotes"
    } else if source.contains('\u{a0}') {
        "replace the no-break space with a plain one"
    } else if source.contains('\\') {
        "write paths with /, or in 'single quotes'"
    } else {
        "write `key = value`, with text in quotes"
    };
    let shown: String = source.chars().take(60).filter(|c| !c.is_control()).collect();
    Failure::usage(format!("{file}:{line}: `{shown}`: {message}; {remedy}"))
}

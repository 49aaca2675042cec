//! An Hjson file as a flat list of dotted keys, each with its line.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::config::settings::{refusal, too_deep};
use crate::config::text::CONFIG_DEPTH;
use crate::error::Failure;

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub value: Value,
    /// The file and line, such as `ds_config.json:12`.
    pub origin: String,
}

impl Entry {
    pub fn error(&self, problem: impl fmt::Display) -> Failure {
        refusal(&self.origin, &self.key, problem)
    }

    pub fn parse<T>(&self, parse: impl Fn(&Value) -> Result<T, String>) -> Result<T, Failure> {
        parse(&self.value).map_err(|problem| self.error(problem))
    }

    pub fn is_auto(&self) -> bool {
        self.value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("auto"))
    }
}

/// Nulls are left out: DeepSpeed reads them as "not set".
pub fn parse(text: &str, file: &str) -> Result<Vec<Entry>, Failure> {
    const REMEDY: &str = "mend it as JSON or Hjson";
    if text.trim().is_empty() {
        return Err(Failure::usage(format!("{file}: is empty; fill it in, or remove `deepspeed`")));
    }
    let text = &to_ascii(text);
    let Root(root) = deser_hjson::from_str(text).map_err(|error| {
        Failure::usage(match error {
            deser_hjson::Error::Syntax { line, code, at, .. } => {
                format!("{file}:{line}: bad syntax at {:?} ({code:?}); {REMEDY}", from_ascii(&at))
            }
            deser_hjson::Error::Serde { line, message, .. } => format!("{file}:{line}: {message}"),
            other => format!("{file}: {other}; {REMEDY}"),
        })
    })?;
    let mut flat = Flattener { file, rest: text, line: 1, entries: Vec::new() };
    flat.walk("", &root);
    Ok(flat.entries)
}

/// The parser panics on a syntax error at a multi-byte character, so each such character is
/// replaced by its code point between two of these marks.
const MARK: char = '\x7f';

fn to_ascii(text: &str) -> String {
    let spell = |character: char| match character {
        // Text that was copied from a web page is often indented with no-break spaces.
        '\u{a0}' => " ".into(),
        ..MARK => character.to_string(),
        _ => format!("{MARK}{}{MARK}", u32::from(character)),
    };
    text.chars().map(spell).collect()
}

fn from_ascii(text: &str) -> String {
    let restore = |(index, part): (usize, &str)| match index % 2 {
        0 => part.to_owned(),
        _ => part.parse().ok().and_then(char::from_u32).map(String::from).unwrap_or_default(),
    };
    text.split(MARK).enumerate().map(restore).collect()
}

struct Flattener<'a> {
    file: &'a str,
    rest: &'a str,
    line: usize,
    entries: Vec<Entry>,
}

impl Flattener<'_> {
    fn walk(&mut self, prefix: &str, table: &Value) {
        for (name, value) in table.as_object().into_iter().flatten() {
            self.skip_to(name);
            let key = format!("{prefix}{}", from_ascii(name).chars().take(100).collect::<String>());
            if value.is_object() {
                self.walk(&format!("{key}."), value);
            } else if !value.is_null() {
                let origin = format!("{}:{}", self.file, self.line);
                self.entries.push(Entry { key, value: value.clone(), origin });
            }
        }
    }

    /// The parser keeps no positions, but it keeps the order, so each key is sought after the last.
    fn skip_to(&mut self, name: &str) {
        while let Some(next) = self.rest.chars().next() {
            let after = self.rest.strip_prefix(name).map(|it| it.trim_start_matches(['"', '\'']));
            if let Some(value) = after.and_then(|after| after.trim_start().strip_prefix(':')) {
                return self.advance(self.rest.len() - value.len());
            }
            let comment_end = match self.rest.as_bytes() {
                [b'/', b'*', ..] => self.rest.find("*/"),
                [b' ' | b'\t' | b'\n' | b',' | b'{', b'#', ..]
                | [b' ' | b'\t' | b'\n' | b',' | b'{', b'/', b'/', ..] => {
                    self.rest[1..].find('\n').map(|end| end + 1)
                }
                _ => Some(next.len_utf8()),
            };
            self.advance(comment_end.unwrap_or(self.rest.len()));
        }
    }

    fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at(bytes);
        self.line += passed.matches('\n').count();
        self.rest = rest;
    }
}

struct Root(Value);

impl<'de> Deserialize<'de> for Root {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Level(0)).map(Self)
    }
}

/// Builds a value, but refuses deep nesting and, as DeepSpeed does, a repeated key.
#[derive(Clone, Copy)]
struct Level(usize);

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.0 >= CONFIG_DEPTH {
            return Err(de::Error::custom(too_deep()));
        }
        deserializer.deserialize_any(Self(self.0 + 1))
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Level {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64);

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(from_ascii(text).into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(if value.is_finite() { value.into() } else { value.to_string().into() })
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut table = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if table.contains_key(&key) {
                return Err(de::Error::custom(format!("{key}: is set twice; keep only one")));
            }
            table.insert(key, entries.next_value_seed(self)?);
        }
        Ok(table.into())
    }
}

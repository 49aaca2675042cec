//! JSON records: objects one after another, on one line each or on several, or in one array.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::reader::{NOT_UTF8, Passage, RECORD_BYTES, Reader, Record, TOO_LONG};
use super::stream::Stream;
use crate::config::text::line_at;
use crate::config::value::quoted;
use crate::error::{Failure, bad_line, unreadable};

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Unknown,
    /// One record on each line, which is the fast case.
    Lines,
    Objects,
    Array,
}

pub struct Json {
    path: PathBuf,
    field: String,
    stream: Stream,
    layout: Layout,
    /// The line of the next byte.
    line: u64,
    /// The source of the latest record.
    record: Vec<u8>,
}

impl Json {
    pub fn open(path: &Path, field: &str) -> Result<Self, Failure> {
        let (stream, layout, record) = (Stream::open(path)?, Layout::Unknown, Vec::new());
        Ok(Self { path: path.into(), field: field.into(), stream, layout, line: 1, record })
    }

    /// Reads the next record's source, and returns the line where it starts.
    fn next_record(&mut self) -> Result<Option<u64>, Failure> {
        self.record.clear();
        loop {
            let buffer = self.stream.bytes.fill_buf();
            let next = buffer.map_err(|error| unreadable(&self.path, error))?.first().copied();
            match (next, self.layout) {
                (None, Layout::Array) => {
                    let problem = "ends before its array does; write or copy the file again";
                    return Err(bad_line(&self.path, self.line, problem));
                }
                (None, _) => return Ok(None),
                (Some(b'\n'), _) => self.line += 1,
                // Files that were joined with `cat` keep their byte-order marks.
                (Some(b' ' | b'\t' | b'\r' | 0xef | 0xbb | 0xbf), _) => {}
                (Some(b'['), Layout::Unknown) => self.layout = Layout::Array,
                (Some(b','), Layout::Array) => {}
                (Some(b']'), Layout::Array) => self.layout = Layout::Objects,
                _ => break,
            }
            self.stream.bytes.consume(1);
        }
        let line = self.line;
        let read = if self.layout == Layout::Lines { self.take_line() } else { self.take_value() };
        read.map_err(|error| unreadable(&self.path, error))?;
        if self.record.len() as u64 >= RECORD_BYTES {
            return Err(bad_line(&self.path, line, TOO_LONG));
        }
        if self.layout == Layout::Unknown {
            let rest = self.stream.bytes.fill_buf().unwrap_or_default();
            let is_line = self.line == line && matches!(rest, [b'\n', ..] | [b'\r', b'\n', ..]);
            self.layout = if is_line { Layout::Lines } else { Layout::Objects };
        }
        Ok(Some(line))
    }

    fn take_line(&mut self) -> std::io::Result<()> {
        self.line += 1;
        self.stream.bytes.by_ref().take(RECORD_BYTES).read_until(b'\n', &mut self.record).map(drop)
    }

    /// Reads one value's source without parsing it, since serde_json's streaming stops at a `NaN`.
    fn take_value(&mut self) -> std::io::Result<()> {
        let (mut depth, mut in_string, mut escaped, mut started) = (0, false, false, false);
        while (self.record.len() as u64) < RECORD_BYTES {
            let buffer = self.stream.bytes.fill_buf()?;
            let end = buffer.iter().position(|&byte| {
                let ends = match byte {
                    // A string cannot hold a line end, so a stray quote spoils only this record.
                    _ if in_string => byte == b'\n',
                    b',' | b']' | b'{' | b'\n' | b'\r' => started && depth == 0,
                    _ => false,
                };
                if ends {
                    return true;
                }
                match byte {
                    b'"' if !escaped => in_string = !in_string,
                    b'{' | b'[' if !in_string => depth += 1,
                    b'}' | b']' if !in_string && depth > 0 => depth -= 1,
                    b'\n' => self.line += 1,
                    _ => {}
                }
                (escaped, started) = (byte == b'\\' && !escaped, true);
                false
            });
            let taken = end.unwrap_or(buffer.len());
            self.record.extend_from_slice(&buffer[..taken]);
            self.stream.bytes.consume(taken);
            if end.is_some() || taken == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Parses the field from the latest record; `None` if the record lacks it.
    fn value(&self, line: u64) -> Result<Option<Value>, Failure> {
        self.field(&self.field, line)
    }

    /// The next record's line, and those of these fields that it has.
    pub fn read_fields(&mut self, names: &[String]) -> Result<Option<Record>, Failure> {
        let Some(line) = self.next_record()? else { return Ok(None) };
        let field =
            |name: &String| self.field(name, line).map(|it| Some((name.clone(), it?))).transpose();
        Ok(Some((line, names.iter().filter_map(field).collect::<Result<_, _>>()?)))
    }

    fn field(&self, name: &str, line: u64) -> Result<Option<Value>, Failure> {
        let json = std::str::from_utf8(&self.record).map_err(|error| {
            let within = line_at(&self.record, error.valid_up_to());
            bad_line(&self.path, line + within - 1, NOT_UTF8)
        })?;
        let parse = |json: &str| {
            let mut parser = serde_json::Deserializer::from_str(json.trim_end());
            let value = Field(name).deserialize(&mut parser)?;
            parser.end().map(|()| value)
        };
        parse(json).or_else(|_| parse(&non_finite_to_null(json))).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            let problem = if error.is_data() {
                format!("is no record ({cause}); write each as {{{name:?}: …}}")
            } else if serde_json::from_str::<IgnoredAny>(&non_finite_to_null(json)).is_ok() {
                format!("{name:?} is no valid text ({cause}); mend or drop the record")
            } else {
                format!("is not JSON ({cause}, column {}); mend or drop the record", error.column())
            };
            bad_line(&self.path, line + (error.line() as u64).saturating_sub(1), problem)
        })
    }
}

impl Reader for Json {
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        let Some(line) = self.next_record()? else { return Ok(None) };
        let text = match self.value(line)? {
            Some(Value::String(text)) => text,
            Some(Value::Null) | None => String::new(),
            Some(other) => {
                let remedy = match other {
                    Value::Object(_) | Value::Array(_) if line == 1 => {
                        "write one record for each text (in pandas, to_json(orient=\"records\", \
                         lines=True)), or set data.field"
                    }
                    _ => "mend the record, or set data.field",
                };
                let (field, other) = (&self.field, quoted(&other));
                let problem = format!("{field:?} is {other}, not text; {remedy}");
                return Err(bad_line(&self.path, line, problem));
            }
        };
        Ok(Some(Passage::record(text, line)))
    }

    fn position(&self) -> u64 {
        self.stream.position()
    }
}

/// Whether the file starts with a JSON record, which must have `field` if that is given.
pub fn starts_with_record(path: &Path, field: Option<&str>) -> Result<bool, Failure> {
    let mut json = Json::open(path, field.unwrap_or_default())?;
    let head = json.stream.bytes.fill_buf().map_err(|error| unreadable(path, error))?;
    let head = head.trim_ascii_start();
    if !head.strip_prefix(b"[").unwrap_or(head).trim_ascii_start().starts_with(b"{") {
        return Ok(false);
    }
    let value = json.next_record().ok().flatten().and_then(|line| json.value(line).ok());
    Ok(value.is_some_and(|value| value.is_some() || field.is_none()))
}

/// The names of the fields of the file's first record.
pub fn first_fields(path: &Path) -> Option<Vec<String>> {
    let mut json = Json::open(path, "").ok()?;
    json.next_record().ok()??;
    let record = non_finite_to_null(std::str::from_utf8(&json.record).ok()?);
    Some(serde_json::from_str::<BTreeMap<String, IgnoredAny>>(&record).ok()?.into_keys().collect())
}

/// Replaces Python's `NaN`, `Infinity` and `-Infinity` outside strings with `null`.
fn non_finite_to_null(json: &str) -> Cow<'_, str> {
    static STRING_OR_NON_FINITE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("it is valid"));
    STRING_OR_NON_FINITE.replace_all(json, |found: &Captures| {
        if found[0].starts_with('"') { found[0].to_owned() } else { "null".into() }
    })
}

/// Takes one field of an object; a dotted name reaches into nested objects. The other fields are
/// never decoded, so a lone surrogate or a huge number in them does no harm.
struct Field<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Option<Value>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_str<E: serde::de::Error>(self, _text: &str) -> Result<Self::Value, E> {
        // The default message would quote the whole text.
        Err(E::custom("it is a bare string"))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut direct, mut nested) = (None, None);
        while let Some(key) = object.next_key::<String>()? {
            match self.0.strip_prefix(&key).map(|rest| (rest, rest.strip_prefix('.'))) {
                Some(("", _)) => direct = Some(object.next_value()?),
                Some((_, Some(inner))) => nested = object.next_value_seed(Field(inner))?,
                _ => object.next_value().map(|IgnoredAny| ())?,
            }
        }
        Ok(direct.or(nested))
    }
}

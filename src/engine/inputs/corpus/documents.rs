//! The text of a file, a block at a time.

use std::fs::File;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::Value;

use super::files::{DataFile, Format};
use super::stream::{self, Stream};
use crate::config::text::{line_at, parse_json};
use crate::config::value::quoted;
use crate::engine::inputs::{bad_file, bad_line, unreadable};
use crate::failure::Failure;

pub const RECORD_BYTES: u64 = 256 << 20;
const BLOCK_BYTES: u64 = 1 << 16;
const NOT_UTF8: &str =
    "is not UTF-8; convert the file, for example with `iconv -f WINDOWS-1252 -t UTF-8`";

/// A whole record, or a stretch of a plain text file.
pub struct Block {
    pub text: String,
    /// The line or row where it starts, from 1.
    pub line: u64,
}

pub struct Blocks {
    path: PathBuf,
    field: String,
    reader: Reader,
    /// Lines or rows that are behind us.
    lines: u64,
}

enum Reader {
    /// With the bytes that the last block left over.
    Text(Stream, Vec<u8>),
    JsonLines(Stream),
    Parquet(RowIter<'static>),
}

impl Blocks {
    pub fn open(file: &DataFile, field: &str) -> Result<Self, Failure> {
        let path = &file.path;
        let reader = match file.format {
            Format::JsonLines => Reader::JsonLines(stream::open(path)?),
            Format::Parquet => Reader::Parquet(column(path, field)?),
            _ => Reader::Text(stream::open(path)?, Vec::new()),
        };
        Ok(Self { path: path.clone(), field: field.into(), reader, lines: 0 })
    }

    /// Empty records are passed over.
    pub fn read(&mut self) -> Result<Option<Block>, Failure> {
        loop {
            let (path, line) = (&self.path, self.lines + 1);
            let text = match &mut self.reader {
                Reader::Text(stream, rest) => stretch(stream, rest, path, line)?,
                Reader::JsonLines(stream) => record(stream, &self.field, path, line)?,
                Reader::Parquet(rows) => row(rows, path, line)?,
            };
            let Some(text) = text else { return Ok(None) };
            self.lines += match self.reader {
                Reader::Text(..) => text.matches('\n').count() as u64,
                _ => 1,
            };
            if !text.is_empty() {
                return Ok(Some(Block { text, line }));
            }
        }
    }
}

/// Never ends inside a character, nor between CR and LF.
fn stretch(
    stream: &mut Stream,
    rest: &mut Vec<u8>,
    path: &Path,
    line: u64,
) -> Result<Option<String>, Failure> {
    let mut bytes = std::mem::take(rest);
    let read = stream.take(BLOCK_BYTES).read_to_end(&mut bytes);
    if read.map_err(|error| unreadable(path, error))? as u64 == BLOCK_BYTES {
        let starts_character = |at: &usize| bytes[*at] & 0xc0 != 0x80;
        let last = (bytes.len() - 4..bytes.len()).rfind(starts_character).unwrap_or(bytes.len());
        *rest = bytes.split_off(last - usize::from(bytes[last - 1] == b'\r'));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let within = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        bad_line(path, line + within as u64 - 1, NOT_UTF8)
    })?;
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// A dotted name reaches into nested objects.
pub fn field_of<'a>(record: &'a Value, field: &str) -> Option<&'a Value> {
    record.get(field).or_else(|| field.split('.').try_fold(record, |within, key| within.get(key)))
}

fn record(
    stream: &mut Stream,
    field: &str,
    path: &Path,
    line: u64,
) -> Result<Option<String>, Failure> {
    let refusal = |problem: &str| Err(bad_line(path, line, problem));
    let mut bytes = Vec::new();
    let read = stream.take(RECORD_BYTES).read_until(b'\n', &mut bytes);
    match read.map_err(|error| unreadable(path, error))? as u64 {
        0 => return Ok(None),
        RECORD_BYTES => return refusal("is over the limit of 256 MiB for a record; split it"),
        _ => {}
    }
    let Ok(json) = std::str::from_utf8(&bytes) else { return refusal(NOT_UTF8) };
    // Files that were joined with `cat` keep their byte-order marks.
    let json = json.trim_start_matches('\u{feff}').trim();
    if json.is_empty() {
        return Ok(Some(String::new()));
    }
    if json.starts_with('[') {
        return refusal("is an array; write one object on each line, as `jq -c '.[]'` does");
    }
    let record: Value = match parse_json(json) {
        Ok(record) => record,
        Err(error) => {
            let cause = error.to_string().replace("line 1 ", "");
            return refusal(&format!("is not JSON ({cause}); write one whole object on each line"));
        }
    };
    match (field_of(&record, field), record.as_object()) {
        (Some(Value::String(text)), _) => Ok(Some(text.clone())),
        (Some(other), _) => refusal(&format!(
            "{field:?} is {}, not text; mend the record, or set data.field",
            quoted(other)
        )),
        (None, Some(fields)) => refusal(&no_field(field, fields.keys().map(String::as_str))),
        (None, None) => refusal(&format!("is not an object; write {{{field:?}: …}} on each line")),
    }
}

fn no_field<'a>(field: &str, others: impl Iterator<Item = &'a str>) -> String {
    let others: Vec<_> = others.take(20).map(|name| quoted(&name.into())).collect();
    format!("has no field {field:?}; set data.field to one of [{}]", others.join(", "))
}

fn column(path: &Path, field: &str) -> Result<RowIter<'static>, Failure> {
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    let reader = SerializedFileReader::new(file).map_err(|error| unreadable(path, error))?;
    let schema = reader.metadata().file_metadata().schema();
    let columns = schema.get_fields();
    let Some(column) = columns.iter().find(|column| column.name() == field) else {
        return Err(bad_file(path, no_field(field, columns.iter().map(|column| column.name()))));
    };
    if !column.is_primitive() || column.get_physical_type() != parquet::basic::Type::BYTE_ARRAY {
        let problem =
            format!("column {field:?} does not hold text; set data.field to one that does");
        return Err(bad_file(path, problem));
    }
    Type::group_type_builder(schema.name())
        .with_fields(vec![column.clone()])
        .build()
        .and_then(|only| RowIter::from_file_into(Box::new(reader)).project(Some(only)))
        .map_err(|error| unreadable(path, error))
}

fn row(rows: &mut RowIter<'static>, path: &Path, number: u64) -> Result<Option<String>, Failure> {
    let Some(row) = rows.next() else { return Ok(None) };
    let cell = row.map_err(|error| unreadable(path, error))?.into_columns().pop();
    let refusal =
        |what| bad_file(path, format!("the text of row {number} is {what}; drop that row"));
    match cell.map(|(_, cell)| cell) {
        Some(Field::Str(text)) => Ok(Some(text)),
        Some(Field::Bytes(bytes)) => {
            String::from_utf8(bytes.data().into()).map(Some).map_err(|_| refusal("not UTF-8"))
        }
        _ => Err(refusal("null")),
    }
}

//! What the readers of all formats give, and the errors that they share.

use std::path::Path;

use crate::config::value::quoted;
use crate::error::{Failure, bad_input};

pub const RECORD_BYTES: u64 = 256 << 20;
pub const TOO_LONG: &str = "is over the limit of 256 MiB for a record; split it";
pub const NOT_UTF8: &str =
    "is not UTF-8; convert the file, for example with `iconv -f WINDOWS-1252 -t UTF-8`";

/// A record's line or row, counted from 1, and some of its fields.
pub type Record = (u64, serde_json::Map<String, serde_json::Value>);
pub type Records = Box<dyn Iterator<Item = Result<Record, Failure>>>;

/// A record or a part of one, or a chunk of plain text.
pub struct Passage {
    /// The text, which is empty for a record whose field is empty, null or missing.
    pub text: String,
    /// The line or row where the passage starts, counted from 1, if that is known.
    pub line: Option<u64>,
    pub starts_record: bool,
    pub ends_record: bool,
}

impl Passage {
    pub fn record(text: String, line: u64) -> Self {
        Self { text, line: Some(line), starts_record: true, ends_record: true }
    }
}

pub trait Reader {
    fn read(&mut self) -> Result<Option<Passage>, Failure>;

    /// Roughly how many bytes of the file have been read, for estimates.
    fn position(&self) -> u64;
}

pub fn no_field(path: &Path, field: &str, others: impl Iterator<Item: AsRef<str>>) -> Failure {
    let others: Vec<_> = others.take(20).map(|name| quoted(&name.as_ref().into())).collect();
    let others = others.join(", ");
    bad_input(path, format!("has no field {field:?}; set data.field to one of [{others}]"))
}

pub fn not_text(path: &Path, field: &str) -> Failure {
    bad_input(path, format!("column {field:?} does not hold text; set data.field to one that does"))
}

pub fn utf8_cell(path: &Path, row: u64, bytes: &[u8]) -> Result<String, Failure> {
    String::from_utf8(bytes.into())
        .map_err(|_| bad_input(path, format!("the text of row {row} is not UTF-8; drop that row")))
}

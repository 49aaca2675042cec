//! The text of a file in any format, a record or a chunk at a time.

mod arrow;
mod csv;
mod json;
mod parquet;
mod stream;
mod text;

use std::path::Path;

pub use self::arrow::FILE_MARK as ARROW_FILE_MARK;
pub use self::json::starts_with_record;
pub use self::stream::plain_start;
use super::files::{DataFile, Format};
use crate::config::value::quoted;
use crate::engine::data::bad_file;
use crate::error::Failure;

const RECORD_BYTES: u64 = 256 << 20;
const TOO_LONG: &str = "is over the limit of 256 MiB for a record; split it";
const NOT_UTF8: &str =
    "is not UTF-8; convert the file, for example with `iconv -f WINDOWS-1252 -t UTF-8`";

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
    fn record(text: String, line: u64) -> Self {
        Self { text, line: Some(line), starts_record: true, ends_record: true }
    }
}

pub trait Reader {
    fn read(&mut self) -> Result<Option<Passage>, Failure>;

    /// Roughly how many bytes of the file have been read, for estimates.
    fn position(&self) -> u64;
}

pub type OpenFile<'a> = (&'a DataFile, Box<dyn Reader>);

pub fn open(file: &DataFile, field: &str) -> Result<Box<dyn Reader>, Failure> {
    Ok(match file.format {
        Format::Json => Box::new(json::Json::open(&file.path, field)?),
        Format::Csv | Format::Tsv => Box::new(csv::Csv::open(file, field)?),
        Format::Parquet => Box::new(parquet::Parquet::open(file, field)?),
        Format::Arrow => Box::new(arrow::Arrow::open(&file.path, field)?),
        Format::Text | Format::Bin | Format::Npy => Box::new(text::Text::open(&file.path)?),
    })
}

/// The error for a corpus, starting with this file, in which none of `records` has a text.
pub fn no_text(file: &DataFile, field: &str, records: u64) -> Failure {
    let fields = (file.format == Format::Json).then(|| json::first_fields(&file.path));
    match fields.flatten().filter(|fields| fields.iter().all(|name| name != field)) {
        Some(fields) => no_field(&file.path, field, fields.iter()),
        None => bad_file(
            &file.path,
            format!(
                "{field:?} is null, empty or missing in all {records} records that were read; \
                 set data.field to the field that holds the text"
            ),
        ),
    }
}

fn no_field(path: &Path, field: &str, others: impl Iterator<Item = impl AsRef<str>>) -> Failure {
    let others: Vec<_> = others.take(20).map(|name| quoted(&name.as_ref().into())).collect();
    let others = others.join(", ");
    bad_file(path, format!("has no field {field:?}; set data.field to one of [{others}]"))
}

fn not_text(path: &Path, field: &str) -> Failure {
    bad_file(path, format!("column {field:?} does not hold text; set data.field to one that does"))
}

fn utf8_cell(path: &Path, row: u64, bytes: &[u8]) -> Result<String, Failure> {
    String::from_utf8(bytes.into())
        .map_err(|_| bad_file(path, format!("the text of row {row} is not UTF-8; drop that row")))
}

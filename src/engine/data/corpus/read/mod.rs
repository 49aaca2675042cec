//! The text of a file in any format, a record or a chunk at a time.

mod arrow;
mod csv;
mod json;
mod parquet;
mod reader;
mod stream;
mod text;

pub use self::arrow::FILE_MARK as ARROW_FILE_MARK;
pub use self::json::starts_with_record;
use self::reader::no_field;
pub use self::reader::{Passage, Reader};
pub use self::stream::Stream;
use super::files::{DataFile, Format};
use crate::error::{Failure, bad_input};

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
    if let Some(fields) = fields.flatten().filter(|fields| fields.iter().all(|name| name != field))
    {
        return no_field(&file.path, field, fields.iter());
    }
    let problem =
        format!("{field:?} is null, empty or missing in all {records} records that were read");
    bad_input(&file.path, problem + "; set data.field to the field that holds the text")
}

//! The text of a file in any format, a record or a chunk at a time.

mod arrow;
mod csv;
mod json;
mod parquet;
mod reader;
mod stream;
mod text;

use serde_json::Value;

pub use self::arrow::FILE_MARK as ARROW_FILE_MARK;
pub use self::json::starts_with_record;
use self::reader::no_field;
pub use self::reader::{Passage, Reader, Record, Records};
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

/// A table gives each nested object the fields that any has, such as every tool's arguments.
fn without_null_fields(records: Records) -> Records {
    fn strip(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(strip),
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(strip);
            }
            _ => {}
        }
    }
    Box::new(records.map(|mut record| {
        record.iter_mut().flat_map(|it| it.1.values_mut()).for_each(strip);
        record
    }))
}

/// The records of a file, with those of the named fields that they have.
pub fn records(file: &DataFile, names: Vec<String>) -> Result<Records, Failure> {
    match file.format {
        Format::Parquet => parquet::records(&file.path, &names).map(without_null_fields),
        Format::Arrow => arrow::records(&file.path, names).map(without_null_fields),
        Format::Csv | Format::Tsv => {
            // Each column has a reader of its own. One that cannot be opened is not there.
            let open = |name: String| Some((csv::Csv::open(file, &name).ok()?, name));
            let mut columns: Vec<_> = names.into_iter().filter_map(open).collect();
            let mut row = move || {
                let mut record = Record::default();
                for (column, name) in &mut columns {
                    let Some(cell) = column.read()? else { return Ok(None) };
                    record.0 = cell.line.unwrap_or_default();
                    record.1.insert(name.clone(), cell.text.into());
                }
                Ok(Some(record).filter(|_| !columns.is_empty()))
            };
            Ok(Box::new(std::iter::from_fn(move || row().transpose())))
        }
        _ => {
            let mut json = json::Json::open(&file.path, "")?;
            Ok(Box::new(std::iter::from_fn(move || json.read_fields(&names).transpose())))
        }
    }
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

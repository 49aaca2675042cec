//! The columns of a Parquet file.

use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{Type, TypePtr};

use super::reader::{Passage, Reader, Records, no_field, not_text, utf8_cell};
use crate::engine::data::corpus::files::DataFile;
use crate::error::{Failure, unreadable};

pub struct Parquet {
    file: DataFile,
    field: String,
    rows: RowIter<'static>,
    rows_read: u64,
    rows_in_all: u64,
}

impl Parquet {
    pub fn open(file: &DataFile, field: &str) -> Result<Self, Failure> {
        let path = &file.path;
        let handle = File::open(path).map_err(|error| unreadable(path, error))?;
        let reader = SerializedFileReader::new(handle).map_err(|error| unreadable(path, error))?;
        let metadata = reader.metadata().file_metadata();
        let (schema, rows_in_all) = (metadata.schema(), metadata.num_rows().max(1) as u64);
        let columns = schema.get_fields();
        let Some(column) = columns.iter().find(|column| column.name() == field) else {
            return Err(no_field(path, field, columns.iter().map(|column| column.name())));
        };
        if !column.is_primitive() {
            return Err(not_text(path, field));
        }
        let only = vec![column.clone()];
        let rows = rows_of(reader, only).map_err(|error| unreadable(path, error))?;
        Ok(Self { file: file.clone(), field: field.into(), rows, rows_read: 0, rows_in_all })
    }
}

impl Reader for Parquet {
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        let Some(row) = self.rows.next() else { return Ok(None) };
        let path = &self.file.path;
        self.rows_read += 1;
        let text = match row.map_err(|error| unreadable(path, error))?.into_columns().pop() {
            Some((_, Field::Str(text))) => text,
            Some((_, Field::Bytes(bytes))) => utf8_cell(path, self.rows_read, bytes.data())?,
            Some((_, Field::Null)) => String::new(),
            _ => return Err(not_text(path, &self.field)),
        };
        Ok(Some(Passage::record(text, self.rows_read)))
    }

    fn position(&self) -> u64 {
        (self.file.bytes as f64 * self.rows_read as f64 / self.rows_in_all as f64) as u64
    }
}

pub fn records(path: &Path, names: &[String]) -> Result<Records, Failure> {
    let open = || -> anyhow::Result<_> {
        let reader = SerializedFileReader::new(File::open(path)?)?;
        let mut columns = reader.metadata().file_metadata().schema().get_fields().to_vec();
        columns.retain(|column| names.iter().any(|name| name == column.name()));
        Ok(rows_of(reader, columns)?)
    };
    let (rows, path) = (open().map_err(|error| unreadable(path, error))?, path.to_owned());
    Ok(Box::new((1..).zip(rows).map(move |(number, row)| {
        let columns = row.map_err(|error| unreadable(&path, error))?.into_columns().into_iter();
        Ok((number, columns.map(|(name, field)| (name, field.to_json_value())).collect()))
    })))
}

/// The file's rows, of which only these columns are read.
fn rows_of(
    reader: SerializedFileReader<File>,
    columns: Vec<TypePtr>,
) -> parquet::errors::Result<RowIter<'static>> {
    let name = reader.metadata().file_metadata().schema().name();
    let only = Type::group_type_builder(name).with_fields(columns).build()?;
    RowIter::from_file_into(Box::new(reader)).project(Some(only))
}

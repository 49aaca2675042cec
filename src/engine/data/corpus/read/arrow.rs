//! The columns of an Arrow stream, as `save_to_disk` writes it, or of an Arrow (Feather) file.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{
    Array, ArrayRef, RecordBatchReader, downcast_dictionary_array, downcast_integer_array,
};
use arrow_ipc::reader::{FileReader, StreamReader};
use serde_json::Value;

use super::reader::{Passage, Reader, Records, no_field, not_text, utf8_cell};
use crate::error::{Failure, bad_input, unreadable};

pub const FILE_MARK: &[u8] = b"ARROW1\0\0";

pub struct Arrow {
    path: PathBuf,
    field: String,
    batches: Box<dyn RecordBatchReader>,
    column: usize,
    /// A handle for reading the position. It shares its offset with the one that `batches` reads.
    file: File,
    /// The latest batch's column. `unread` is its remaining rows, and `span` its bytes in the file.
    cells: Option<ArrayRef>,
    unread: Range<usize>,
    span: Range<u64>,
    rows_read: u64,
}

impl Arrow {
    pub fn open(path: &Path, field: &str) -> Result<Self, Failure> {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let batches = batches(&file).map_err(|error| unreadable(path, error))?;
        let schema = batches.schema();
        let names = || schema.fields().iter().map(|column| column.name());
        let column = names().position(|name| name == field);
        Ok(Self {
            path: path.into(),
            field: field.into(),
            batches,
            column: column.ok_or_else(|| no_field(path, field, names()))?,
            file,
            cells: None,
            unread: 0..0,
            span: 0..0,
            rows_read: 0,
        })
    }
}

impl Reader for Arrow {
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        loop {
            if let Some((cells, row)) = self.cells.as_ref().zip(self.unread.next()) {
                self.rows_read += 1;
                let bytes = cell(cells, row).ok_or_else(|| not_text(&self.path, &self.field))?;
                let text = utf8_cell(&self.path, self.rows_read, bytes)?;
                return Ok(Some(Passage::record(text, self.rows_read)));
            }
            let Some(batch) = self.batches.next() else { return Ok(None) };
            let batch = batch.map_err(|error| unreadable(&self.path, error))?;
            self.cells = Some(batch.column(self.column).clone());
            self.unread = 0..batch.num_rows();
            self.span = self.span.end..self.file.stream_position().unwrap_or(0);
        }
    }

    fn position(&self) -> u64 {
        let share = self.unread.start as f64 / self.unread.end.max(1) as f64;
        self.span.start + (self.span.end.saturating_sub(self.span.start) as f64 * share) as u64
    }
}

pub fn records(path: &Path, names: Vec<String>) -> Result<Records, Failure> {
    let opened = File::open(path).map_err(Into::into).and_then(|file| batches(&file));
    let (batches, path) = (opened.map_err(|error| unreadable(path, error))?, path.to_owned());
    let rows = batches.flat_map(|batch| {
        let batch = batch.map_err(|error| error.to_string());
        (0..batch.as_ref().map_or(1, |it| it.num_rows())).map(move |row| (batch.clone(), row))
    });
    Ok(Box::new((1..).zip(rows).map(move |(number, (batch, row))| {
        let batch = batch.map_err(|error| unreadable(&path, error))?;
        let field = |name: &String| {
            let problem =
                || format!("column {name:?} is of a type that no chat has; write it as JSON Lines");
            let value =
                json(batch.column_by_name(name)?, row).ok_or_else(|| bad_input(&path, problem()));
            Some(value.map(|value| (name.clone(), value)))
        };
        Ok((number, names.iter().filter_map(field).collect::<Result<_, _>>()?))
    })))
}

/// A cell that is made of lists, structs, text, numbers and booleans.
fn json(cells: &dyn Array, row: usize) -> Option<Value> {
    if cells.is_null(row) || cells.data_type().is_null() {
        return Some(Value::Null);
    }
    if let Some(object) = cells.as_struct_opt() {
        let fields = object.column_names().into_iter().zip(object.columns());
        return fields.map(|(name, column)| Some((name, json(column, row)?))).collect();
    }
    let list = cells.as_list_opt::<i32>().map(|it| it.value(row));
    if let Some(items) = list.or_else(|| Some(cells.as_list_opt::<i64>()?.value(row))) {
        return (0..items.len()).map(|item| json(&items, item)).collect();
    }
    downcast_integer_array!(cells => Some(cells.value(row).into()), _ => None)
        .or_else(|| Some(cells.as_primitive_opt::<Float32Type>()?.value(row).into()))
        .or_else(|| Some(cells.as_primitive_opt::<Float64Type>()?.value(row).into()))
        .or_else(|| Some(cells.as_boolean_opt()?.value(row).into()))
        .or_else(|| Some(str::from_utf8(cell(cells, row)?).ok()?.into()))
}

fn batches(file: &File) -> anyhow::Result<Box<dyn RecordBatchReader>> {
    let mut mark = [0; FILE_MARK.len()];
    file.read_exact_at(&mut mark, 0)?;
    let input = BufReader::new(file.try_clone()?);
    Ok(match mark == FILE_MARK {
        true => Box::new(FileReader::try_new(input, None)?),
        false => Box::new(StreamReader::try_new(input, None)?),
    })
}

/// The bytes of one cell: empty for a null, and `None` if the column does not hold text.
fn cell(cells: &dyn Array, row: usize) -> Option<&[u8]> {
    if cells.is_null(row) || cells.data_type().is_null() {
        return Some(&[]);
    }
    // pandas writes a categorical column this way.
    if cells.as_any_dictionary_opt().is_some() {
        return downcast_dictionary_array!(
            cells => cell(cells.values(), cells.key(row)?),
            _ => None
        );
    }
    let text = (cells.as_string_opt::<i32>().map(|it| it.value(row)))
        .or_else(|| cells.as_string_opt::<i64>().map(|it| it.value(row)))
        .or_else(|| cells.as_string_view_opt().map(|it| it.value(row)));
    text.map(str::as_bytes)
        .or_else(|| cells.as_binary_opt::<i32>().map(|it| it.value(row)))
        .or_else(|| cells.as_binary_opt::<i64>().map(|it| it.value(row)))
}

//! CSV and TSV with a header row.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Take};
use std::path::PathBuf;

use csv::{ByteRecord, ReaderBuilder};
use regex::bytes::RegexBuilder;

use super::reader::{NOT_UTF8, Passage, RECORD_BYTES, Reader, TOO_LONG, no_field};
use super::stream::Stream;
use crate::engine::data::corpus::files::{DataFile, Format};
use crate::error::{Failure, bad_line, unreadable};

/// The separator and the quoting are judged from this much of the file.
const HEAD_BYTES: u64 = 1 << 20;
/// A sentinel row appended to the file to detect an unclosed quote. The parser accepts such a
/// quote, and this row then turns up inside the quoted cell.
const END_ROW: &[u8] = b"\n\0\n";

type Rows = Chain<Chain<Cursor<Vec<u8>>, Stream>, &'static [u8]>;
type Input = Take<BareBackslashes>;

pub struct Csv {
    path: PathBuf,
    rows: csv::Reader<Input>,
    row: ByteRecord,
    column: usize,
    columns: usize,
    /// Whether a space follows each separator, as in a table that was typed.
    is_spaced: bool,
}

impl Csv {
    pub fn open(file: &DataFile, field: &str) -> Result<Self, Failure> {
        let path = &file.path;
        let (mut stream, mut head) = (Stream::open(path)?, Vec::new());
        let read = stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
        read.map_err(|error| unreadable(path, error))?;
        let usual = if file.format == Format::Tsv { b'\t' } else { b',' };
        // Spreadsheets in much of the world save "CSV" with semicolons.
        let separator = [usual, b',', b';', b'\t', b'|']
            .into_iter()
            .find(|separator| find_column(&header(&head, *separator), field).is_some())
            .unwrap_or(usual);
        let names = header(&head, separator);
        let column =
            find_column(&names, field).ok_or_else(|| no_field(path, field, names.iter()))?;
        let is_spaced = column > 0 && names[1..].iter().all(|name| name.starts_with(' '));

        let mut builder = ReaderBuilder::new();
        builder.delimiter(separator).flexible(true);
        let mut escapes = false;
        if head.contains(&b'"') && !is_quoted(&head, separator, r#"[^"]|"""#) {
            if is_quoted(&head, separator, r#"[^"\\]|\\."#) {
                // Spark escapes a quote with a backslash.
                builder.escape(Some(b'\\'));
                escapes = true;
            } else if separator == b'\t' {
                // Many TSV files use no quoting, so their quotes are ordinary text.
                builder.quoting(false);
            }
        }
        let rows = BufReader::new(Cursor::new(head).chain(stream).chain(END_ROW));
        let input = BareBackslashes { rows, escapes, in_quotes: false, after_backslash: false };
        let input = input.take(RECORD_BYTES);
        let (rows, row) = (builder.from_reader(input), ByteRecord::new());
        Ok(Self { path: path.clone(), rows, row, column, columns: names.len(), is_spaced })
    }
}

impl Reader for Csv {
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        self.rows.get_mut().set_limit(RECORD_BYTES);
        let read = self.rows.read_byte_record(&mut self.row);
        if !read.map_err(|error| unreadable(&self.path, error))? || self.row == vec![b"\0"] {
            return Ok(None);
        }
        let line = self.row.position().map_or(1, csv::Position::line);
        let refusal = |problem: &str| Err(bad_line(&self.path, line, problem));
        if self.rows.get_ref().limit() == 0 {
            return refusal(TOO_LONG);
        }
        if self.row.as_slice().ends_with(END_ROW) {
            return refusal("opens a quote that is never closed; check that the file is whole");
        }
        if self.row.as_slice().trim_ascii().is_empty() {
            return Ok(Some(Passage::record(String::new(), line)));
        }
        let surplus = self.row.iter().skip(self.columns).any(|cell| !cell.is_empty());
        if self.row.len() < self.columns || surplus {
            return refusal(&format!(
                "has {} cells, but the header has {}; quote texts that hold a separator or a \
                 line end, or mend the row",
                self.row.len(),
                self.columns
            ));
        }
        let cell = &self.row[self.column];
        let unspaced = cell.strip_prefix(b" ").filter(|_| self.is_spaced);
        if unspaced.is_some_and(|cell| cell.starts_with(b"\"")) {
            return refusal("has a space before a quote; remove the spaces after the separators");
        }
        match std::str::from_utf8(unspaced.unwrap_or(cell)) {
            Ok(text) => Ok(Some(Passage::record(text.into(), line))),
            Err(_) => refusal(NOT_UTF8),
        }
    }

    fn position(&self) -> u64 {
        self.rows.get_ref().get_ref().rows.get_ref().get_ref().0.get_ref().1.position()
    }
}

/// Where a backslash escapes quotes, the parser drops it before any character. This reader doubles
/// the backslashes that escape nothing, as in `C:\dir`, so that they stay in the text.
struct BareBackslashes {
    rows: BufReader<Rows>,
    escapes: bool,
    in_quotes: bool,
    after_backslash: bool,
}

impl Read for BareBackslashes {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if !self.escapes {
            return self.rows.read(out);
        }
        let (input, mut taken, mut written) = (self.rows.fill_buf()?, 0, 0);
        while let (Some(&byte), Some(slot)) = (input.get(taken), out.get_mut(written)) {
            let escaped = std::mem::take(&mut self.after_backslash);
            if escaped && !matches!(byte, b'"' | b'\\') {
                *slot = b'\\';
            } else {
                self.in_quotes ^= byte == b'"' && !escaped;
                self.after_backslash = byte == b'\\' && self.in_quotes && !escaped;
                (*slot, taken) = (byte, taken + 1);
            }
            written += 1;
        }
        self.rows.consume(taken);
        Ok(written)
    }
}

fn header(head: &[u8], separator: u8) -> Vec<String> {
    let mut rows = ReaderBuilder::new().delimiter(separator).from_reader(head);
    let names = rows.byte_headers().into_iter().flatten();
    names.map(|name| String::from_utf8_lossy(name).into()).collect()
}

/// Finds a column by its exact name, or else ignoring case and spaces, since people type headers.
fn find_column(names: &[String], field: &str) -> Option<usize> {
    let exact = names.iter().position(|name| name == field);
    exact.or_else(|| names.iter().position(|name| name.trim().eq_ignore_ascii_case(field)))
}

/// Whether every cell that has a quote is quoted, with `inner` as the pattern of one character.
fn is_quoted(head: &[u8], separator: u8, inner: &str) -> bool {
    let ends = format!(r"\x{separator:02x}\r\n");
    let cell = format!(r#""(?:{inner})*"|[^"{ends}]*"#);
    let cut_cell = if head.len() as u64 == HEAD_BYTES {
        format!(r#"|"(?:{inner})*.?"#)
    } else {
        String::new()
    };
    let pattern = format!("(?s)^(?:(?:{cell})[{ends}])*(?:{cell}{cut_cell})$");
    RegexBuilder::new(&pattern).unicode(false).build().is_ok_and(|it| it.is_match(head))
}

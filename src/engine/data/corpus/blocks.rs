//! A long corpus as small blocks in a shuffled order, so that whatever part of the stream has been
//! tokenised is a fair sample of the whole.
//!
//! The texts of all files, end to end, are cut about every `size` bytes. Each cut depends only on
//! the bytes that follow it, so neighbouring blocks agree on it and every byte is in one block.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::files::{DataFile, Kind};
use super::order::{mix, permute};
use super::read::{self, OpenFile, Passage, Reader};
use super::summary::Records;
use super::unpack::{RECORD_END, Unpacked};
use crate::error::{Failure, bad_input, unreadable};

#[derive(Debug, Serialize, Deserialize)]
pub struct Blocks {
    pub text: Unpacked,
    /// The offset at which each file's text ends, with all texts laid end to end.
    ends: Vec<u64>,
    /// The nominal size of a block, in bytes.
    pub size: u64,
    pub seed: u64,
}

impl Blocks {
    pub fn new(text: Unpacked, size: u64, seed: u64) -> Self {
        let ends = text.texts.iter().scan(0, |end, text| {
            *end += text.bytes;
            Some(*end)
        });
        Self { ends: ends.collect(), text, size, seed }
    }

    pub fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn count(&self) -> u64 {
        self.bytes().div_ceil(self.size)
    }

    pub fn records(&self) -> Records {
        let records = || self.text.texts.iter().map(|text| text.records);
        let taken = records().map(|it| it.taken).sum();
        Records { taken, skipped: records().map(|it| it.skipped).sum() }
    }

    /// Opens the block at `place` in the shuffled order, with a reader for each file that it spans.
    pub fn open<'a>(
        &self,
        place: u64,
        files: &'a [DataFile],
    ) -> Result<Vec<OpenFile<'a>>, Failure> {
        let start = permute(place, self.count(), mix(!self.seed)) * self.size;
        let (end, mut readers) = (start + self.size, Vec::new());
        for index in self.ends.partition_point(|file_end| *file_end <= start)..files.len() {
            let file_start = self.ends[index] - self.text.texts[index].bytes;
            if file_start >= end {
                break;
            }
            let range = start.saturating_sub(file_start)..end - file_start;
            let excerpt = self.excerpt(index, files, range)?;
            readers.push((&files[index], Box::new(excerpt) as Box<dyn Reader>));
        }
        Ok(readers)
    }

    /// Reads one file's text in `range`, with each end moved forward to the next good cut.
    fn excerpt(
        &self,
        index: usize,
        files: &[DataFile],
        range: Range<u64>,
    ) -> Result<Excerpt, Failure> {
        let (file, (path, offset)) = (&files[index], self.text.locate(index, files));
        let (length, is_records) = (self.text.texts[index].bytes, file.kind() == Kind::Records);
        // A cut lies between two bytes, so the byte before the range is read too.
        let first = range.start.saturating_sub(1);
        let mut bytes = vec![0; (length.min(range.end + self.size) - first) as usize];
        File::open(&path)
            .and_then(|handle| handle.read_exact_at(&mut bytes, offset + first))
            .map_err(|error| unreadable(&path, error))?;
        let cut = |at: u64| match at {
            0 => 0,
            _ if at >= length => bytes.len(),
            _ => {
                let from = (at - 1 - first) as usize;
                let ahead = &bytes[from..bytes.len().min(from + self.size as usize)];
                from + best_cut(ahead, is_records)
            }
        };
        let (start, end) = (cut(range.start), cut(range.end));
        let mut starts_record = is_records && (start == 0 || bytes[start - 1] == RECORD_END);
        let mut passages = Vec::new();
        for part in bytes[start..end].split_inclusive(|byte| is_records && *byte == RECORD_END) {
            let whole = part.strip_suffix(&[RECORD_END]).filter(|_| is_records);
            let text =
                String::from_utf8(whole.unwrap_or(part).into()).map_err(|_| first_fault(file))?;
            let ends_record = whole.is_some();
            passages.push(Passage { text, line: None, starts_record, ends_record });
            starts_record = true;
        }
        Ok(Excerpt { passages: passages.into_iter(), bytes_read: 0 })
    }
}

/// The index (at least 1) of the first end of a record, or else of a line, a word or a character.
fn best_cut(bytes: &[u8], is_records: bool) -> usize {
    let first = |is_break: &dyn Fn(u8, u8) -> bool| {
        bytes.windows(2).position(|pair| is_break(pair[0], pair[1])).map(|at| at + 1)
    };
    let record_end = if is_records { bytes.iter().position(|it| *it == RECORD_END) } else { None };
    (record_end.map(|at| at + 1))
        .or_else(|| first(&|last, next| last == b'\n' && !matches!(next, b'\n' | b'\r')))
        .or_else(|| first(&|last, next| !last.is_ascii_whitespace() && next == b' '))
        .or_else(|| first(&|last, next| next & 0xc0 != 0x80 && (last, next) != (b'\r', b'\n')))
        .unwrap_or(bytes.len())
}

/// Rereads a file from its start to report the line of an error, since blocks have no line numbers.
fn first_fault(file: &DataFile) -> Failure {
    let read_all = || {
        let mut reader = read::open(file, "")?;
        while reader.read()?.is_some() {}
        Ok(())
    };
    let changed = || bad_input(&file.path, "changed during the run; start it again");
    read_all().err().unwrap_or_else(changed)
}

struct Excerpt {
    passages: std::vec::IntoIter<Passage>,
    bytes_read: u64,
}

impl Reader for Excerpt {
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        Ok(self.passages.next().inspect(|passage| self.bytes_read += passage.text.len() as u64))
    }

    fn position(&self) -> u64 {
        self.bytes_read
    }
}

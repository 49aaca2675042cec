//! Plain text, a chunk at a time.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::reader::{NOT_UTF8, Passage, Reader};
use super::stream::Stream;
use crate::config::text::line_at;
use crate::error::{Failure, bad_line, unreadable};

const CHUNK_BYTES: u64 = 1 << 16;

pub struct Text {
    path: PathBuf,
    stream: Stream,
    /// The bytes that the last chunk left over.
    rest: Vec<u8>,
    line: u64,
}

impl Text {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        Ok(Self { path: path.into(), stream: Stream::open(path)?, rest: Vec::new(), line: 1 })
    }
}

impl Reader for Text {
    /// A chunk never ends inside a character, nor between CR and LF.
    fn read(&mut self) -> Result<Option<Passage>, Failure> {
        let mut bytes = std::mem::take(&mut self.rest);
        let read = self.stream.bytes.by_ref().take(CHUNK_BYTES).read_to_end(&mut bytes);
        if read.map_err(|error| unreadable(&self.path, error))? as u64 == CHUNK_BYTES {
            let starts_character = |at: &usize| bytes[*at] & 0xc0 != 0x80;
            let last = (bytes.len() - 4..bytes.len()).rfind(starts_character);
            let last = last.unwrap_or(bytes.len());
            self.rest = bytes.split_off(last - usize::from(bytes[last - 1] == b'\r'));
        }
        let line = self.line;
        let text = String::from_utf8(bytes).map_err(|error| {
            let within = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            bad_line(&self.path, line + within - 1, NOT_UTF8)
        })?;
        self.line += text.bytes().filter(|byte| *byte == b'\n').count() as u64;
        let passage = Passage { text, line: Some(line), starts_record: false, ends_record: false };
        Ok(Some(passage).filter(|passage| !passage.text.is_empty()))
    }

    fn position(&self) -> u64 {
        self.stream.position()
    }
}

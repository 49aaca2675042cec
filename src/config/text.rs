//! Small text files, as editors on any system save them.

use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{Failure, bad_input, bad_line};

pub const CONFIG_BYTES: u64 = 1 << 20;
pub const CONFIG_DEPTH: usize = 32;
pub const LFS_MARK: &[u8] = b"version https://git-lfs";
pub const LFS_PROBLEM: &str =
    "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository";

/// The error for a file with zero bytes, which decoded text never has.
pub const ZERO_BYTES: &str = "has zero bytes, so it is not text, or it is UTF-32 or UTF-16 without a byte-order mark; save it as UTF-8";

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub fn decoded<R: Read>(bytes: R) -> impl Read + use<R> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// The number of the line at `offset`, counted from 1.
pub fn line_at(text: &[u8], offset: usize) -> u64 {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count() as u64
}

/// A file's text with `\n` for every line end, if it has at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, Failure> {
    let refusal = |problem: &str| bad_input(path, problem);
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| decoded(file).take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| refusal(&format!("cannot be read: {error}; check the path")))?;
    if bytes.len() as u64 > limit {
        let problem = format!("is over the limit of {} MiB; is it the right file?", limit >> 20);
        return Err(refusal(&problem));
    }
    if bytes.starts_with(LFS_MARK) {
        return Err(refusal(LFS_PROBLEM));
    }
    if bytes.contains(&0) {
        return Err(refusal(ZERO_BYTES));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        bad_line(path, line, "is not UTF-8; save the file as UTF-8")
    })?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

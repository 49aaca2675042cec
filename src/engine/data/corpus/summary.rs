//! What was taken from the corpus, counted and put into words.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::DataFile;
use super::read;
use crate::error::Failure;
use crate::text::printable;

/// A corpus that starts with this many records without a text is not read to its end.
const MAX_LEADING_SKIPS: u64 = 1_000_000;
const NAMES_SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    pub taken: u64,
    /// The records whose text is null, missing or empty.
    pub skipped: u64,
}

impl Records {
    pub fn count(&mut self, has_text: bool) {
        *(if has_text { &mut self.taken } else { &mut self.skipped }) += 1;
    }

    /// Refuses a corpus, starting with `first`, if these records show that it has no text.
    pub fn require_text(
        &self,
        first: &DataFile,
        field: &str,
        are_all: bool,
    ) -> Result<(), Failure> {
        let least = if are_all { 1 } else { MAX_LEADING_SKIPS };
        if self.taken == 0 && self.skipped >= least {
            return Err(read::no_text(first, field, self.skipped));
        }
        Ok(())
    }
}

/// Lists paths as `a.txt, b.txt`, or as the first few followed by `and 7 more`.
pub fn some_of(paths: impl ExactSizeIterator<Item = impl AsRef<Path>>) -> String {
    let more = paths.len().saturating_sub(NAMES_SHOWN);
    let name = |path: &Path| printable(&path.to_string_lossy()).into_owned();
    let names: Vec<_> = paths.take(NAMES_SHOWN).map(|path| name(path.as_ref())).collect();
    names.join(", ")
        + &if more > 0 { format!(" and {} more", grouped(more as u64)) } else { String::new() }
}

/// Describes files as `2 files (a.txt, b.txt)`.
pub fn files(root: &Path, files: &[DataFile]) -> String {
    let names = files.iter().map(|file| file.path.strip_prefix(root).unwrap_or(&file.path));
    format!("{} ({})", counted(files.len() as u64, "file"), some_of(names))
}

/// Formats a count with its noun, as in `1 file` or `1,234 tokens`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

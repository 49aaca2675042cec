//! Which files `data.path` names, and what each one holds.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{documents, stream};
use crate::config::text::{LFS_MARK, LFS_PROBLEM};
use crate::config::{Config, Data};
use crate::engine::inputs::{bad_file, unreadable};
use crate::failure::Failure;

const MAX_FILES: usize = 1_000_000;
/// Also what ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Text,
    JsonLines,
    Parquet,
    Bin,
    Npy,
}

impl Format {
    fn holds(self) -> &'static str {
        match self {
            Self::Text => "plain text",
            Self::JsonLines | Self::Parquet => "records",
            Self::Bin | Self::Npy => "tokens",
        }
    }
}

/// At least one file, in the order of their paths.
pub fn list(config: &Config, data: &Data) -> Result<Vec<DataFile>, Failure> {
    let name = data.path.display();
    let refusal = |problem: String| config.error("data.path", problem);
    let mut paths = Vec::new();
    if data.path.exists() {
        gather(&data.path, 0, &mut paths)?;
    } else if name.to_string().contains(['*', '?', '[']) {
        for path in expand(&data.path).map_err(refusal)? {
            gather(&path, 0, &mut paths)?;
        }
    } else {
        return Err(refusal(format!("{name} does not exist; name a file, a folder or a glob")));
    }
    paths.sort();
    paths.dedup();
    let identified = |path: PathBuf| Ok(DataFile { format: format(&path, &data.field)?, path });
    let files: Vec<_> = paths.into_iter().map(identified).collect::<Result<_, Failure>>()?;
    let Some(first) = files.first() else {
        return Err(refusal(format!("{name} has no files; name a file, a folder or a glob")));
    };
    match files.iter().find(|file| file.format.holds() != first.format.holds()) {
        None => Ok(files),
        Some(other) => Err(refusal(format!(
            "{} holds {} but {} holds {}; choose one kind with a glob, such as \"data/*.jsonl\"",
            first.path.display(),
            first.format.holds(),
            other.path.display(),
            other.format.holds()
        ))),
    }
}

fn expand(pattern: &Path) -> Result<Vec<PathBuf>, String> {
    // Brackets in the name of a folder that exists, the config's own perhaps, are just brackets.
    let root = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("/"));
    let rest = pattern.strip_prefix(root).unwrap_or(pattern);
    let escaped = Path::new(&glob::Pattern::escape(&root.to_string_lossy())).join(rest);
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(&escaped.to_string_lossy(), options)
        .map_err(|error| format!("{}: {}; mend the glob", pattern.display(), error.msg))?;
    found.collect::<Result<_, _>>().map_err(|error| format!("{error}; narrow the glob"))
}

fn gather(path: &Path, depth: usize, paths: &mut Vec<PathBuf>) -> Result<(), Failure> {
    let kind = path.metadata().map_err(|error| unreadable(path, error))?;
    if depth > MAX_DEPTH || paths.len() >= MAX_FILES {
        let limits = format!("{MAX_FILES} files or {MAX_DEPTH} levels of folders");
        return Err(bad_file(path, format!("is past the limit of {limits}; narrow data.path")));
    }
    if path.to_str().is_none() {
        return Err(bad_file(path, "has a name that is not UTF-8; rename it"));
    }
    if kind.is_file() {
        paths.push(path.into());
    } else if kind.is_dir() {
        for entry in path.read_dir().map_err(|error| unreadable(path, error))? {
            let entry = entry.map_err(|error| unreadable(path, error))?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                gather(&entry.path(), depth + 1, paths)?;
            }
        }
    } else {
        return Err(bad_file(path, "is a pipe or a device; save its contents to a file"));
    }
    Ok(())
}

/// By content where that is certain, else by name.
fn format(path: &Path, field: &str) -> Result<Format, Failure> {
    let mut head = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(32).read_to_end(&mut head))
        .map_err(|error| unreadable(path, error))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let inner = [".gz", ".gzip", ".zst", ".zstd"].iter().find_map(|end| name.strip_suffix(end));
    let extension = inner.unwrap_or(&name).rsplit_once('.').map_or("", |(_, end)| end);
    let foreign = [
        (&b"PK\x03\x04"[..], "a zip archive"),
        (b"\xfd7zXZ\0", "compressed with xz"),
        (b"BZh91AY", "compressed with bzip2"),
        (b"%PDF-", "a PDF"),
    ];
    if let Some((_, what)) = foreign.iter().find(|(mark, _)| head.starts_with(mark)) {
        return Err(bad_file(path, format!("is {what}; extract the text first")));
    }
    match extension {
        _ if head.starts_with(LFS_MARK) => Err(bad_file(path, LFS_PROBLEM)),
        _ if head.starts_with(b"\x93NUMPY") => Ok(Format::Npy),
        _ if head.starts_with(b"PAR1\x15") => Ok(Format::Parquet),
        "bin" | "npy" | "parquet" if inner.is_some() => {
            Err(bad_file(path, "is read in place, so cannot be compressed; decompress it first"))
        }
        "bin" => Ok(Format::Bin),
        "npy" => Ok(Format::Npy),
        "parquet" => Ok(Format::Parquet),
        "jsonl" | "ndjson" | "json" => Ok(Format::JsonLines),
        "csv" | "tsv" | "arrow" => Err(bad_file(
            path,
            "is a table in a format that is not read; save it as JSON Lines or Parquet, \
             or name it .txt to train on it as it stands",
        )),
        _ if opens_with_record(path, (extension == "txt").then_some(field))? => {
            Ok(Format::JsonLines)
        }
        _ => Ok(Format::Text),
    }
}

/// With a `field`, only a record that has it counts.
fn opens_with_record(path: &Path, field: Option<&str>) -> Result<bool, Failure> {
    let mut text = stream::open(path)?.take(documents::RECORD_BYTES);
    match std::io::BufRead::fill_buf(&mut text) {
        Ok(start) if start.trim_ascii_start().starts_with(b"{") => {}
        Err(error) if error.kind() != ErrorKind::InvalidData => {
            return Err(unreadable(path, error));
        }
        _ => return Ok(false),
    }
    let first = serde_json::Deserializer::from_reader(text).into_iter::<Value>().next();
    Ok(
        matches!(first, Some(Ok(record)) if field.is_none_or(|field| documents::field_of(&record, field).is_some())),
    )
}

//! Detects a file's format: by its content where that is certain, or else by its name.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::names::Name;
use crate::config::text::{LFS_MARK, LFS_PROBLEM};
use crate::engine::data::corpus::read::{self, ARROW_FILE_MARK};
use crate::error::{Failure, bad_input, unreadable};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Text,
    Json,
    Csv,
    Tsv,
    Parquet,
    Arrow,
    Bin,
    Npy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[strum(to_string = "plain text")]
    Text,
    Records,
    Tokens,
}

impl DataFile {
    pub fn identify(path: PathBuf, field: &str) -> Result<Self, Failure> {
        let metadata = path.metadata().map_err(|error| unreadable(&path, error))?;
        if !metadata.is_file() {
            return Err(bad_input(&path, "is a pipe or a device; save its contents to a file"));
        }
        if path.to_str().is_none() {
            return Err(bad_input(&path, "has a name that is not UTF-8; rename it"));
        }
        Ok(Self { format: format(&path, field)?, bytes: metadata.len(), path })
    }

    pub fn kind(&self) -> Kind {
        match self.format {
            Format::Text => Kind::Text,
            Format::Bin | Format::Npy => Kind::Tokens,
            _ => Kind::Records,
        }
    }
}

fn format(path: &Path, field: &str) -> Result<Format, Failure> {
    let mut head = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(32).read_to_end(&mut head))
        .map_err(|error| unreadable(path, error))?;
    let Name { extension, is_compressed, .. } = Name::of(path);
    let foreign = [(&b"PK\x03\x04"[..], "a zip archive"), (b"%PDF-", "a PDF")];
    if let Some((_, what)) = foreign.iter().find(|(mark, _)| head.starts_with(mark)) {
        return Err(bad_input(path, format!("is {what}; extract the text first")));
    }
    Ok(match extension.as_str() {
        _ if head.starts_with(LFS_MARK) => return Err(bad_input(path, LFS_PROBLEM)),
        _ if head.starts_with(b"\x93NUMPY") => Format::Npy,
        _ if head.starts_with(b"PAR1\x15") => Format::Parquet,
        _ if head.starts_with(ARROW_FILE_MARK) => Format::Arrow,
        "bin" | "npy" | "parquet" | "arrow" | "feather" if is_compressed => {
            let problem = "is read in place, so cannot be compressed; decompress it first";
            return Err(bad_input(path, problem));
        }
        "bin" => Format::Bin,
        "npy" => Format::Npy,
        "parquet" => Format::Parquet,
        "arrow" | "feather" => Format::Arrow,
        "jsonl" | "ndjson" | "json" => Format::Json,
        "csv" => Format::Csv,
        "tsv" => Format::Tsv,
        _ if read::starts_with_record(path, (extension == "txt").then_some(field))? => Format::Json,
        _ => Format::Text,
    })
}

//! A snapshot or a recording, opened for the screen or for a comparison.

use std::path::Path;

use super::recording::FILE_NAME;
use super::recording::replay::Replay;
use super::snapshot::{parse_snapshot, schema_of};
use crate::error::Failure;
use crate::fs::{bad_file, read_within_limit};
use crate::profile::Snapshot;

pub enum Stored {
    Snapshot(Box<Snapshot>),
    Recording(Box<Replay>),
}

impl Stored {
    /// Opens a file by its content, not its name. A run's folder stands for its recording.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.into() };
        Self::parse(read_within_limit(&path)?).map_err(|problem| bad_file(&path, &problem))
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        if schema_of(&bytes).is_some_and(|schema| schema.starts_with("dstop.recording/")) {
            Ok(Self::Recording(Replay::new(bytes)?.into()))
        } else {
            Ok(Self::Snapshot(parse_snapshot(&bytes)?.into()))
        }
    }

    pub fn last_snapshot(self) -> Snapshot {
        match self {
            Self::Snapshot(snapshot) => *snapshot,
            Self::Recording(mut replay) => replay.snapshot(usize::MAX),
        }
    }
}

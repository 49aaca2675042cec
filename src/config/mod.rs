//! train.toml: its types, loading, validation and diagnostics.

mod types;

use std::path::Path;

pub use types::*;

use crate::failure::Failure;

/// Who supplies the model and the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// `[model]` and `[data]` name them.
    Configured,
    /// A Rust program does, so the keys that would name them are refused.
    Custom,
}

/// Reads a config and applies `--set table.key=value` overrides. No file means all defaults.
pub fn load(
    _file: Option<&Path>,
    _sets: &[String],
    _workload: Workload,
) -> Result<Config, Failure> {
    todo!()
}

/// The built-in config of `dstop demo`, whose text is unpacked into the user's cache.
pub fn demo(_sets: &[String]) -> Result<Config, Failure> {
    todo!()
}

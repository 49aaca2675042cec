//! The error that reaches a user: what went wrong, what to do, and the exit code.

use std::fmt::Display;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a run ended. The failure's code becomes the exit code.
pub type RunResult = Result<(), Failure>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The process's exit code.
    pub code: u8,
    /// The cause and the remedy.
    pub message: String,
}

impl Failure {
    /// The run or the request failed: exit code 1.
    pub fn run(message: impl Into<String>) -> Self {
        Self { code: 1, message: message.into() }
    }

    /// Bad usage, config, input file or pattern: exit code 2.
    pub fn usage(message: impl Into<String>) -> Self {
        Self { code: 2, message: message.into() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::run(format!("{error:#}")))
    }
}

/// A fault in one of the user's files. `problem` ends with the remedy.
pub fn bad_input(path: &Path, problem: impl Display) -> Failure {
    Failure::usage(format!("{}: {problem}", path.display()))
}

pub fn bad_line(path: &Path, line: u64, problem: impl Display) -> Failure {
    Failure::usage(format!("{}:{line}: {problem}", path.display()))
}

pub fn unreadable(path: &Path, error: impl Display) -> Failure {
    bad_input(path, format!("cannot be read: {error}; check that it is whole and yours to read"))
}

/// Separates a `Failure`, which the caller reports and survives, from any other error.
pub fn recoverable<T>(result: anyhow::Result<T>) -> anyhow::Result<Result<T, Failure>> {
    result.map(Ok).or_else(|error| error.downcast().map(Err))
}

//! The error that reaches a user: what went wrong, what to do, and the exit code.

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

//! A problem with a run, in words.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// For example `non_finite`, `stall`, `no_gradient` or `duplicate_hook`.
    pub kind: String,
    pub module: Option<String>,
    pub rank: Option<u32>,
    /// What was seen, with its figures.
    pub message: String,
    /// What to change.
    pub remedy: Option<String>,
}

impl Finding {
    /// The key that identifies a finding while its figures change.
    pub fn subject(&self) -> (&str, Option<&str>, Option<u32>) {
        (&self.kind, self.module.as_deref(), self.rank)
    }
}

//! A problem with a run, in words.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The name of the rule that made the finding, such as `non_finite`, `stall` or `no_gradient`.
    pub kind: String,
    pub module: Option<String>,
    pub rank: Option<u32>,
    /// What was seen, with its figures.
    pub message: String,
    /// What to change to be rid of the problem.
    pub remedy: Option<String>,
}

impl Finding {
    /// The key that identifies a finding while its figures change.
    pub fn subject(&self) -> (&str, Option<&str>, Option<u32>) {
        (&self.kind, self.module.as_deref(), self.rank)
    }
}

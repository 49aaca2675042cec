//! A problem with a run, in words.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Excerpt, Frame};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The name of the rule that made the finding, such as `non_finite`, `stall` or `no_gradient`.
    pub kind: String,
    #[serde(default)]
    pub severity: Severity,
    pub module: Option<String>,
    /// The rank that causes the problem, and not those that wait for it.
    pub rank: Option<u32>,
    /// That rank's host, in a job on several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The first step that has the problem.
    pub step: Option<u64>,
    /// `FILE:LINE` of the cause, in the user's own code where that is on the stack.
    pub source: Option<String>,
    /// What was seen, with its figures.
    pub message: String,
    /// What to change to be rid of the problem.
    pub remedy: Option<String>,
    /// The finding was true, but its symptom has gone.
    #[serde(default)]
    pub past: bool,
    /// The Python stack at the cause, outermost frame first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<Frame>,
    /// The lines around `source`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<Excerpt>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The job has died, stands still, or learns wrongly.
    Error,
    /// The job is slower than it could be, or may be heading for an error.
    #[default]
    Warning,
}

impl Finding {
    /// The key that identifies a finding while its figures change.
    pub fn subject(&self) -> (&str, Option<&str>, Option<u32>) {
        (&self.kind, self.module.as_deref(), self.rank)
    }

    /// Whether the finding says that the job stands still now.
    pub fn is_standstill(&self) -> bool {
        !self.past && matches!(&self.kind[..], "stall" | "collective_mismatch")
    }

    /// `rank 3`, or `rank 3 on node7`.
    pub fn culprit(&self) -> Option<String> {
        let host = self.host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
        Some(format!("rank {}{host}", self.rank?))
    }

    /// `train.py:12`, without the folder.
    pub fn short_source(&self) -> Option<&str> {
        self.source.as_deref()?.rsplit('/').next()
    }
}

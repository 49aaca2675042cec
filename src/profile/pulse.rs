//! The little that a screen hears between two snapshots of a large model.

use serde::{Deserialize, Serialize};

use super::{Profile, Snapshot};
use crate::protocol::{Real, State};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub state: State,
    pub step: u64,
    /// Of the steps that a snapshot holds.
    pub losses: Vec<Real>,
    pub findings: usize,
}

impl Pulse {
    /// Whether a snapshot from the time of `earlier` would now mislead, rather than only lag.
    /// Means change fast while they rest on few steps.
    pub fn outdates(&self, earlier: &Self) -> bool {
        self.state != earlier.state
            || self.findings > earlier.findings
            || self.losses.len() > 2 * earlier.losses.len()
    }
}

impl Profile {
    pub fn pulse(&self) -> Pulse {
        Pulse {
            state: self.state(),
            step: self.step,
            losses: self.steps().iter().filter_map(|step| step.loss).collect(),
            findings: self.findings().len(),
        }
    }
}

impl Snapshot {
    pub fn pulse(&self) -> Pulse {
        Pulse {
            state: self.state,
            step: self.step,
            losses: self.steps.iter().filter_map(|step| step.loss).collect(),
            findings: self.findings.len(),
        }
    }
}

//! Draws every finding, and the blame for a failed run, from a profile. No I/O and no clock, so a
//! replay gives what the live run gave.

mod compute_time;
mod ending;
mod evidence;
mod rules;
#[cfg(test)]
mod tests;

pub use ending::ending;
pub use rules::{findings, late_ranks};

use crate::profile::{Profile, Snapshot};

pub fn snapshot(profile: &Profile) -> Snapshot {
    profile.snapshot_with(findings(profile))
}

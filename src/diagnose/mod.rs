//! Draws every finding, and the blame for a failed run, from a profile. No I/O and no clock, so a
//! replay gives what the live run gave.

mod checksums;
mod compute_time;
mod ending;
mod evidence;
mod first_cause;
mod late_ranks;
mod past;
mod rules;
mod standstill;
#[cfg(test)]
mod tests;
mod wording;

pub use ending::ending;
pub use late_ranks::late_ranks;
pub use past::FindingAges;
pub use rules::{KINDS, findings};
pub use standstill::may_await_unseen_rank;

use crate::profile::{Profile, Snapshot};

pub fn snapshot(profile: &Profile) -> Snapshot {
    profile.snapshot_with(findings(profile))
}

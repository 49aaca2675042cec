//! Folds events into a profile. No I/O and no clock, so a replay gives what the live run gave.

mod snapshot;

pub use snapshot::*;

use crate::protocol::Record;

#[derive(Default)]
pub struct Profile {}

impl Profile {
    pub fn apply(&mut self, _record: &Record) {
        todo!()
    }

    pub fn snapshot(&self) -> Snapshot {
        todo!()
    }
}

//! Where every event of a live run ends up: the profile, and the files in the run's folder.

use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::profile::{Profile, Snapshot};
use crate::protocol::{Event, Record};

pub struct Journal {
    profile: Profile,
    /// Counts the events so far, so that a client can wait for a change.
    version: u64,
    snapshot: Option<Arc<Snapshot>>,
}

impl Journal {
    pub fn new(_dir: &Path) -> Self {
        Self { profile: Profile::default(), version: 0, snapshot: None }
    }

    pub fn add(&mut self, record: &Record) {
        self.profile.apply(record);
        self.version += 1;
        self.snapshot = None;
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn snapshot(&mut self) -> Arc<Snapshot> {
        self.snapshot.get_or_insert_with(|| Arc::new(self.profile.snapshot())).clone()
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// After the last event.
    pub fn finish(&mut self) {}
}

pub fn stamp(rank: Option<u32>, event: Event) -> Record {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Record { at_ns: since_epoch.as_nanos() as u64, rank, event }
}

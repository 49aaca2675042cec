mod checks;
mod ending;
mod facts;
mod figures;
mod job;
mod split_jobs;
mod stall;

use crate::profile::{Profile, Snapshot};
use crate::protocol::Finding;

/// Short forms for the tests of every layer.
impl Profile {
    pub fn findings(&self) -> Vec<Finding> {
        super::findings(self)
    }

    pub fn snapshot(&self) -> Snapshot {
        super::snapshot(self)
    }
}

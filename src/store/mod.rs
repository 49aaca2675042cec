//! The files that dstop writes in order to open them again: snapshots and recordings.

pub mod recording;
mod snapshot;
mod stored;

use snapshot::schema_of;
pub use snapshot::{parse_snapshot, write_snapshot};
pub use stored::Stored;

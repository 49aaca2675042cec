//! Files that other tools and later runs read.

mod file;
mod snapshot;

pub use file::write_atomically;
pub use snapshot::{read_snapshot, write_snapshot};

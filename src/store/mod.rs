//! The files that dstop writes in order to open them again: snapshots and recordings.

pub mod recording;
mod snapshot;
mod stored;
#[cfg(test)]
mod tests;
mod v1;
pub mod v2;

pub use snapshot::write_snapshot;
pub use stored::Stored;

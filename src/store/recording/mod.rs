//! A run's events as JSON lines: a header, then records, with a keyframe now and then that stands
//! in for everything before it.

mod rate_limit;
mod recorder;
pub mod replay;
mod segments;
#[cfg(test)]
mod tests;

pub use recorder::{FILE_NAME, LIMITS, Recorder};

//! A run's events as JSON lines: a header, then records, with a keyframe now and then that stands
//! in for everything before it.

#[cfg(test)]
mod compatibility;
mod prose;
mod rate_limit;
mod recorder;
pub mod replay;
mod segments;
#[cfg(test)]
mod tests;

pub use recorder::Recorder;

const SCHEMA: &str = "dstop.recording/1";
/// The recording's name in the run's folder.
pub const FILE_NAME: &str = "recording.jsonl";
/// How a keyframe's line starts.
const KEYFRAME: &str = r#"{"keyframe":"#;

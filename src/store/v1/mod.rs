//! Reads format 1 of recordings, which dstop no longer writes. Its other events read as they are.

mod keyframe;
mod prose;

pub use keyframe::{SCHEMA, migrate};
pub use prose::ProseFindings;

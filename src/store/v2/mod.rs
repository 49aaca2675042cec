//! Format 2 of recordings, which dstop writes. A field here may be added, with a default, but never
//! changed. The reducer's types are free to change, as long as they convert.

mod keyframe;
mod parts;

pub use keyframe::{KEYFRAME, Keyframe, SCHEMA};

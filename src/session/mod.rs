//! Launching, supervising, attaching to, recording and replaying runs.

pub mod feed;

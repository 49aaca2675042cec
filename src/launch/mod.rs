//! Launchers for jobs that are not dstop's own. The engine's launcher is `engine::launch`.

pub mod python;

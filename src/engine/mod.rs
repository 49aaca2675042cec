//! The training engine: the only user of libtorch and CUDA.

pub mod checkpoint;
pub mod data;
pub mod estimate;
mod ffi;
pub mod job;
pub mod launch;
mod models;
pub mod nn;
pub mod parallel;
mod partition;
mod probes;
pub mod train;

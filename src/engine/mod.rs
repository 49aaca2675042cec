//! The training engine: the only user of libtorch and CUDA.

mod blueprint;
mod comm;
mod device;
mod executor;
mod ffi;
pub mod forecast;
mod guard;
mod hooks;
pub mod inputs;
mod itinerary;
mod launch;
mod models;
pub mod nn;
mod prepare;
mod probes;
mod rank;
mod reporter;
mod squares;
mod storage;
mod trainer;
mod zero;

pub use ffi::c10d::Store;
pub use ffi::cuda::gpu_count;
pub use launch::*;
pub use prepare::{prepare, use_custom_model};
pub use rank::run_rank;

const LIBTORCH_VERSION: &str = "2.11.0";

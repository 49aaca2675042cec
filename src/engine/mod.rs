//! The training engine: the only user of libtorch and CUDA.

mod blueprint;
mod comm;
mod device;
mod executor;
mod ffi;
pub mod forecast;
mod guard;
mod hooks;
pub mod host;
pub mod inputs;
mod itinerary;
mod launch;
mod loader;
mod models;
pub mod nn;
mod prepare;
mod probes;
mod rank;
mod readback;
mod reporter;
mod squares;
mod storage;
mod trainer;
mod zero;

pub use device::{announcement, usable_gpus};
pub use ffi::c10d::Store;
pub use launch::*;
pub use prepare::{prepare, use_custom_model};
pub use rank::run_rank;
pub use storage::export;
pub use storage::folders::latest_in as latest_checkpoint;

const LIBTORCH_VERSION: &str = "2.11.0";

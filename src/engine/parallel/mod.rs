//! Runs a partitioned model on a rank's device: the pipeline, ZeRO and their communication.

pub mod comm;
pub mod device;
pub mod executor;
pub mod zero;

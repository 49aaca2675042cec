//! How work and weights are divided among ranks. Pure: no tensors, no I/O.

pub mod cost;
pub mod peak;
pub mod schedule;
pub mod shards;
pub mod stages;

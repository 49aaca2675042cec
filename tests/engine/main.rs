//! The training engine, through the binary and the public API.

#![cfg(feature = "engine")]

mod checkpoints;
mod counting;
mod doctor;
mod example;
mod exports;
mod faults;
mod kernels;
mod layouts;
mod pipeline;
mod probes;
mod saving;
mod sharding;
#[path = "../support/mod.rs"]
mod support;
mod trained;

//! `top` for model training. The manual starts at the README.
//!
//! As a library it has one use: describe a model with `nn`, and hand it to `train`.

// Much of config, plan and host serves only the engine; the full build still finds dead code.
#![cfg_attr(not(feature = "engine"), allow(dead_code, unused_imports))]

mod cli;
mod client;
mod config;
mod diagnose;
#[cfg(feature = "engine")]
mod engine;
mod error;
mod export;
mod fs;
mod host;
mod launch;
mod pattern;
mod plan;
mod profile;
mod protocol;
mod redact;
mod store;
mod supervisor;
mod text;
mod transport;
mod ui;
mod units;

use std::process::ExitCode;

#[cfg(feature = "engine")]
pub use engine::nn;
/// The version of tch that modules are written with.
#[cfg(feature = "engine")]
pub use tch;

/// Keeps the manual's example compiling.
#[cfg(all(doctest, feature = "engine"))]
#[doc = include_str!("../docs/rust-models.md")]
struct Manual;

/// Runs the `dstop` command line with this process's arguments.
pub fn main() -> ExitCode {
    cli::main(config::Workload::Configured)
}

/// Runs the same command line on a model of your own: the screen, hooks, ZeRO and the pipeline.
///
/// dstop starts this program again for each rank, with the same arguments, and calls `model` once
/// in each process. So call this first thing in `main`, and have `model` give the same every time.
#[cfg(feature = "engine")]
pub fn train(model: impl Fn() -> nn::Model + Send + Sync + 'static) -> ExitCode {
    engine::train::use_custom_model(Box::new(model));
    cli::main(config::Workload::Custom)
}

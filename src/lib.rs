//! `top` for model training. The manual starts at the README.

#![allow(dead_code, unused_imports)]

mod cli;
mod config;
#[cfg(feature = "engine")]
mod engine;
mod export;
mod failure;
mod pattern;
mod plan;
mod profile;
mod protocol;
mod session;
mod text;
mod ui;
mod units;

/// Runs the `dstop` command line with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}

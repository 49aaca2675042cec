//! Runs as processes: the command line, the supervisor, signals, terminals and several hosts.

#[path = "../support/mod.rs"]
mod support;

mod commands;

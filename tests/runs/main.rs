//! Runs as processes: the command line, the supervisor, signals, terminals and several hosts.

#[path = "../support/mod.rs"]
mod support;

mod commands;
#[cfg(feature = "engine")]
mod faults;
#[cfg(feature = "engine")]
mod hosts;
#[cfg(feature = "engine")]
mod lifecycle;
mod manual;
mod supervisor;
#[cfg(feature = "engine")]
mod terminals;

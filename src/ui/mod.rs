//! The terminal screen. It draws snapshots and sends requests, and knows nothing else of a run.

mod digest;
mod event_loop;
mod figures;
mod keyboard;
mod keys;
pub mod run_list;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod views;
mod widgets;

pub use event_loop::run;
pub use state::{Exit, Role};

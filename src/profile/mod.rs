//! Folds events into a profile. No I/O and no clock, so a replay gives what the live run gave.

mod health;
mod hook_layout;
mod hooks;
mod liveness;
mod memory_series;
mod module_layout;
mod modules;
mod numerics;
mod rank;
mod rates;
mod reducer;
mod series;
mod snapshot;
pub mod stats;
mod summary;
#[cfg(test)]
pub mod synthetic;
#[cfg(test)]
mod tests;
mod timings;
mod totals;
mod tree;
mod window;

pub use health::Health;
pub use hooks::Inventory;
pub use liveness::{Liveness, Process};
pub use memory_series::MemorySeries;
pub use rank::{Counts, Rank};
pub use reducer::Profile;
pub use series::Series;
pub use snapshot::*;
pub use timings::{Block, Period, Timings};
pub use totals::{Moments, Totals};
pub use tree::Tree;
pub use window::{Tick, Window};

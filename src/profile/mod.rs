//! Folds events into a profile. No I/O and no clock, so a replay gives what the live run gave.

mod collectives;
mod counts;
mod health;
mod hook_layout;
mod hooks;
mod kernels;
mod limits;
mod liveness;
mod lower_bounds;
mod memory_series;
mod metrics;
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
mod tree_union;
mod window;

pub use counts::Counts;
pub use hooks::Inventory;
pub use kernels::{GapRow, KernelRow, KernelTable};
pub use liveness::{Liveness, Process};
pub use memory_series::MemorySeries;
pub use metrics::Metrics;
pub use rank::Rank;
pub use reducer::Profile;
pub use snapshot::*;
pub use timings::{Block, Period, Timings};
pub use totals::{Moments, Totals};
pub use tree::Tree;
pub use window::{Tick, Window};

//! A profile in the forms that people and other tools read.

mod csv;
pub mod diff;
pub mod grid;
pub mod marks;
pub mod milestones;
pub mod plain;
pub mod prometheus;
pub mod report;
pub mod sections;
pub mod stacks;
mod table;
pub mod tensorboard;
mod trace;
pub mod verdict;

pub use self::csv::module_csv;
pub use grid::grid;
pub use table::module_table;
pub use trace::write_trace;

//! A snapshot, with everything that is derived by walking its modules or hooks.
//!
//! A digest is made once for each snapshot, and a frame then reads only the rows that it draws. So a
//! key slows down little with the size of the model.

mod figures;
mod hooks;
mod operations;
mod snapshot;
mod tree;

pub use figures::Figures;
pub use hooks::{MARKS, Total};
pub use snapshot::Digest;
pub use tree::Tree;

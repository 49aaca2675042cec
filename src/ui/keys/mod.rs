//! Keys. Dispatch, the footer, the help and the manual's list all read the one table in `table`.

mod action;
mod binding;
mod conditions;
mod dispatch;
mod table;

pub use action::{Action, RunAction};
pub use dispatch::{action, hints};
pub use table::SECTIONS;

//! What the screen remembers, and how keys and updates change it. No drawing, no I/O, no clock.

mod actions;
mod app;
mod baseline;
mod commands;
mod filter;
mod form;
mod input;
mod inventory;
mod notices;
mod outline;
mod position;

pub use app::{App, Controls, Dialog, Effect, Exit, ListRow, Role, View};
pub use baseline::Baseline;
pub use filter::filter_by;
pub use form::{Field, Form, Sampler};
pub use inventory::{HookSort, Inventory};
pub use notices::{Notice, Notices};
pub use outline::{Outline, Sort};
pub use position::{Cursor, Motion, Replay, Scroll, Zoom};

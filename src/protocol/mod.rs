//! What sources (engine ranks, the Python agent) and the supervisor say to each other: one JSON
//! value a line. A recording stores these events, so they may gain optional fields but never
//! change the meaning of one.

mod command;
mod event;
mod fact;
mod figures;
mod finding;
mod model;
mod process;
mod rank;
mod real;

pub use command::*;
pub use event::*;
pub use fact::*;
pub use figures::*;
pub use finding::*;
pub use model::*;
pub use process::*;
pub use rank::*;
pub use real::Real;

/// The version of the messages on a supervisor's socket.
pub const VERSION: u32 = 1;

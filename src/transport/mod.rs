//! How processes find each other and exchange messages.

pub mod delta;
mod patch;
pub mod registry;
pub mod relay;
pub mod wire;

//! How processes find each other and exchange messages.

pub mod registry;
pub mod wire;

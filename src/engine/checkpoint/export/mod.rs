//! Exports weights as a folder that `transformers` loads, from a run's ranks or a checkpoint.

mod adapter;
mod sources;
mod target;

pub use self::adapter::adapter_settings;
pub use self::sources::{from_checkpoint, from_ranks};
pub use self::target::Target;

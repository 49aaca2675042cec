//! Runs a partitioned model on a rank's device: the pipeline, ZeRO and their communication.

mod comm;
pub mod device;
mod executor;
mod zero;

pub use comm::{Direction, Group, Groups, Label, PeerLost, RankGrid};
pub use device::Hardware;
pub use executor::{Executor, PassFailure, Totals, samples};
pub use zero::{OptimizerState, StepNorms, Weight, Zero, moment_count};

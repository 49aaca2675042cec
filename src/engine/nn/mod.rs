//! Describes a model for one device. dstop adds sharding, the pipeline and hooks from outside.
//!
//! A [`Module`] holds no tensor, only the shapes of its [`Param`]s, so no rank ever has to hold
//! the whole model. Its forward function gets the weights from a [`Call`].

mod call;
mod layers;
mod model;
mod module;
mod ops;
mod tensor_ops;
mod tree;

pub use call::Call;
pub(crate) use call::{Cache, Forward, Mode, Pass, Run, Watcher, Weights};
pub use layers::{batch_norm, conv2d, group_norm, linear};
pub use model::{Batch, DataError, Model};
pub(crate) use model::{Data, LayerSpec, Loss};
pub use module::{Module, Param};
pub(crate) use ops::{Activation, Attention, Definition, Ops, RotaryTable, Value, rows_per_chunk};
pub use tree::Init;
pub(crate) use tree::{Parameter, Role, Tree};

//! Weights on disk: the model's files, checkpoints and exports. Each rank touches only its share.

pub mod checkpoint;
pub mod export;
pub mod load;
pub mod manifest;
mod tensor_file;

//! The files that a run reads: the model's, from a folder or the hub, and the corpus.

mod corpus;
mod events;
mod inputs;
mod loader;
mod model;
mod spec;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use corpus::{ChatSizes, Chats, Corpus, Samples, Windows};
pub use events::OnEvent;
pub use inputs::{Inputs, Outline, prepare, preview};
pub use loader::{Loader, Needs, to_device};
pub use model::weights::read_header as read_safetensors_header;
pub use model::{ADAPTER_PREFIX, ADAPTER_SETTINGS, ADAPTER_WEIGHTS};
pub use spec::*;
pub use tokenizer::{COMPANIONS, Codec};

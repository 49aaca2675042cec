//! The files that a run reads: the model's, from a folder or the hub, and the corpus.

mod corpus;
mod model;
mod spec;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use corpus::{Codec, Corpus};
pub use model::weights::check as check_safetensors;
use serde::{Deserialize, Serialize};
pub use spec::*;

use self::model::Source;
use crate::config::{Config, Init};
use crate::failure::Failure;
use crate::protocol::Event;

/// Takes progress and log lines to the supervisor, from any thread.
pub type OnEvent = Arc<dyn Fn(Event) + Send + Sync>;

/// Made once by the supervisor and handed to every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub model: ModelFiles,
    pub corpus: Corpus,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFiles {
    /// Short, for the header.
    pub name: String,
    /// config.json with `[model.config]` applied; an export writes it back.
    pub config_json: serde_json::Map<String, serde_json::Value>,
    pub spec: ModelSpec,
    /// Safetensors files; none under `init = "random"`.
    pub weights: Vec<PathBuf>,
    /// Files that an export copies beside the weights, such as the tokenizer's.
    pub companions: Vec<PathBuf>,
}

/// The architecture alone: nothing but config.json is fetched.
pub fn describe(config: &Config) -> Result<ModelFiles, Failure> {
    Source::new(config, Arc::new(drop))?.describe()
}

/// Downloads what is missing and checks it. Tokenising may go on in the background afterwards.
pub fn prepare(config: &Config, on_event: OnEvent) -> Result<Inputs, Failure> {
    let source = Source::new(config, on_event.clone())?;
    let mut model = source.describe()?;
    // The corpus comes first, so that a slip in its path does not wait for a long download.
    let corpus = Corpus::prepare(config, &source, &model.spec, &on_event)?;
    if config.model.init == Init::Pretrained {
        model.weights = source.weights()?;
    }
    model.companions = match corpus.own_tokenizer(config) {
        Some(path) if path.ends_with("tokenizer.json") => vec![path.into()],
        Some(_) => Vec::new(),
        None => source.companions(),
    };
    Ok(Inputs { model, corpus })
}

/// A fault in one of the user's files. `problem` ends with the remedy.
fn bad_file(path: &Path, problem: impl Display) -> Failure {
    Failure::usage(format!("{}: {problem}", path.display()))
}

fn bad_line(path: &Path, line: u64, problem: impl Display) -> Failure {
    Failure::usage(format!("{}:{line}: {problem}", path.display()))
}

fn unreadable(path: &Path, error: impl Display) -> Failure {
    bad_file(path, format!("cannot be read: {error}; check that it is whole and yours to read"))
}

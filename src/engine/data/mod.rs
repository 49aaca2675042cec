//! The files that a run reads: the model's, from a folder or the hub, and the corpus.

mod corpus;
pub mod loader;
mod model;
mod spec;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use corpus::Corpus;
pub use model::weights::read_header as read_safetensors_header;
use serde::{Deserialize, Serialize};
pub use spec::*;
pub use tokenizer::Codec;

use self::corpus::{HeadStart, Preparation};
use self::model::ModelSource;
use self::tokenizer::Choice;
use crate::config::{Config, Init};
use crate::error::Failure;
use crate::protocol::Event;

/// Takes progress and log lines to the supervisor, from any thread.
pub type OnEvent = Arc<dyn Fn(Event) + Send + Sync>;

/// The model's files and the corpus, prepared once by the supervisor and handed to every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub model: ModelFiles,
    pub corpus: Corpus,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFiles {
    /// The model's short name, for the screen's header.
    pub name: String,
    /// config.json with `[model.config]` applied and the token ids of the tokenizer in use; an
    /// export writes it back.
    pub config_json: serde_json::Map<String, serde_json::Value>,
    pub spec: ModelSpec,
    /// The safetensors files; empty under `init = "random"`.
    pub weights: Vec<PathBuf>,
    /// Files that an export copies beside the weights, such as the tokenizer's.
    pub companions: Vec<PathBuf>,
}

/// Reads the model's architecture, fetching nothing but config.json.
pub fn describe(config: &Config) -> Result<ModelFiles, Failure> {
    ModelSource::new(config, Arc::new(drop))?.describe()
}

/// Downloads what is missing and checks it. Tokenising may go on in the background afterwards.
pub fn prepare(config: &Config, on_event: OnEvent) -> Result<Inputs, Failure> {
    let source = ModelSource::new(config, on_event.clone())?;
    let mut model = source.describe()?;
    let data = config.data.as_ref().ok_or_else(|| config.error("data.path", "is missing"))?;
    // Select the corpus first, so that a mistake in its path is reported before a long download.
    let selection = corpus::select(config, data, &on_event)?;
    let choice = Choice::new(config, data, &source, &model);
    let holds_tokens = selection.holds_tokens();
    // With token files, "bytes" is only the default and did not make them, so it is not exported.
    match choice.as_ref() {
        Ok(choice) if !(holds_tokens && choice.tokenizer.is_bytes()) => {
            choice.equip(&mut model, &source)?
        }
        // Defer only a usage error (code 2) about the model's own tokenizer; token files need none.
        Err(failure) if data.tokenizer != "model" || failure.code != 2 => {
            return Err(failure.clone());
        }
        _ => {}
    }
    let tokenizer = choice.map(|choice| choice.tokenizer);
    let (vocab, head_start) = (model.spec.vocab as u64, HeadStart::of(&tokenizer));
    let preparation = Preparation { config, data, vocab, head_start, on_event: &on_event };
    let corpus = preparation.corpus(selection, tokenizer)?;
    if config.model.init == Init::Pretrained {
        model.weights = source.weights()?;
    }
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

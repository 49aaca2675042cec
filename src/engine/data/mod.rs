//! The files that a run reads: the model's, from a folder or the hub, and the corpus.

mod corpus;
mod events;
mod loader;
mod model;
mod spec;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::sync::Arc;

pub use corpus::Corpus;
pub use events::OnEvent;
pub use loader::{Loader, to_device};
pub use model::weights::read_header as read_safetensors_header;
use serde::{Deserialize, Serialize};
pub use spec::*;
pub use tokenizer::{COMPANIONS, Codec};

use self::corpus::{HeadStart, Preparation};
use self::model::ModelSource;
use self::tokenizer::Choice;
use crate::config::{Config, Init};
use crate::error::Failure;

/// The model's files and the corpus, prepared once by the supervisor and handed to every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub model: ModelFiles,
    pub corpus: Corpus,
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

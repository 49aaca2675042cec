//! The files that a run reads: the model's, from a folder or the hub, and the corpus.

mod spec;

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use spec::*;

use crate::config::Config;
use crate::failure::Failure;
use crate::protocol::Progress;

pub type OnProgress = Arc<dyn Fn(Progress) + Send + Sync>;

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

/// Downloads what is missing and checks it. Tokenising may go on in the background afterwards.
pub fn prepare(_config: &Config, _on_progress: OnProgress) -> Result<Inputs, Failure> {
    todo!()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Corpus {}

impl Corpus {
    pub fn open(&self) -> Result<Samples, Failure> {
        todo!()
    }

    /// Loads the tokenizer, which ranks need only to generate.
    pub fn codec(&self) -> Result<Codec, Failure> {
        todo!()
    }
}

pub struct Samples {}

impl Samples {
    /// Appends the `seq_len + 1` tokens of the run's `position`th sample (from 0), after
    /// shuffling and wrapping round. The same position always gives the same tokens.
    pub fn read(&mut self, _position: u64, _tokens: &mut Vec<i64>) -> Result<(), Failure> {
        todo!()
    }
}

pub struct Codec {}

impl Codec {
    pub fn encode(&self, _text: &str) -> Result<Vec<i64>, Failure> {
        todo!()
    }

    pub fn decode(&self, _tokens: &[i64]) -> String {
        todo!()
    }
}

//! The corpus: files of text or tokens, read as one stream and cut into samples.

mod cache;
mod codec;
mod documents;
mod files;
mod order;
mod pieces;
mod stream;
#[cfg(test)]
mod tests;
mod tokens;

use std::path::Path;

use serde::{Deserialize, Serialize};

use self::cache::{Cache, Extent, Recipe};
pub use self::codec::Codec;
use self::codec::Tokenizer;
use self::files::Format;
use self::order::Order;
use self::tokens::{TokenFile, TokenReader};
use super::model::Source;
use super::{ModelSpec, OnEvent};
use crate::config::{Config, Data};
use crate::failure::Failure;

/// Tokens that are ready before training starts: a few seconds' work for each kind of tokenizer.
const HEAD_START: u64 = 1 << 20;
const HEAD_START_OF_BYTES: u64 = 1 << 26;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Corpus {
    store: Store,
    /// Files of tokens need none in order to train, so its absence is kept for later.
    tokenizer: Result<Tokenizer, Failure>,
    vocab: u64,
    order: Order,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Store {
    Tokens(Vec<TokenFile>),
    Text(Recipe),
}

impl Corpus {
    pub(super) fn prepare(
        config: &Config,
        source: &Source,
        spec: &ModelSpec,
        on_event: &OnEvent,
    ) -> Result<Self, Failure> {
        let data = config.data.as_ref().ok_or_else(|| config.error("data.path", "is missing"))?;
        let files = files::list(config, data)?;
        let tokenizer = find_tokenizer(config, data, source);
        let vocab = spec.vocab as u64;
        let seq_len = u64::from(data.seq_len);
        let seed = data.shuffle.then_some(config.train.seed);
        let (store, order, tokens) = if matches!(files[0].format, Format::Bin | Format::Npy) {
            let described = files.iter().map(|file| TokenFile::describe(file, &data.dtype, vocab));
            let files: Vec<_> = described.collect::<Result<_, _>>()?;
            let mut reader = TokenReader::new(files.clone(), vocab);
            let tokens = reader.len();
            reader.read(0, tokens.min(HEAD_START), &mut Vec::new())?;
            (Store::Tokens(files), Order { seq_len, seed, first_window: u64::MAX }, tokens)
        } else {
            let tokenizer = tokenizer.clone()?;
            let head_start =
                if tokenizer == Tokenizer::Bytes { HEAD_START_OF_BYTES } else { HEAD_START };
            let order = Order { seq_len, seed, first_window: head_start.div_ceil(seq_len) };
            let samples = config.train.steps.saturating_mul(config.train.global_batch.into());
            let head_start = order.first_window * seq_len + 1;
            let goal = order.tokens_needed(samples - 1).max(head_start);
            let recipe = Recipe::new(files, tokenizer, &data.field, spec, goal)?;
            let extent = Cache::open(recipe.clone())?.wait_for(head_start, Some(on_event))?;
            (Store::Text(recipe), order, extent.tokens)
        };
        if tokens <= seq_len {
            let problem = format!(
                "{} has {tokens} tokens, and one sample takes seq_len + 1 = {}; \
                 add text or lower data.seq_len",
                data.path.display(),
                seq_len + 1
            );
            return Err(config.error("data.path", problem));
        }
        Ok(Self { store, tokenizer, vocab, order })
    }

    /// The tokenizer's file, if the config names one instead of the model's.
    pub(super) fn own_tokenizer(&self, config: &Config) -> Option<&Path> {
        match &self.tokenizer {
            Ok(Tokenizer::File(path)) if config.data.as_ref()?.tokenizer != "model" => Some(path),
            _ => None,
        }
    }

    /// Changes with the tokenizer's content, and not with its path or host.
    pub fn tokenizer_fingerprint(&self) -> String {
        match &self.tokenizer {
            Ok(Tokenizer::Bytes) => "bytes".into(),
            Ok(Tokenizer::File(path)) => {
                let content = std::fs::read(path).unwrap_or_default();
                format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&content))
            }
            Err(_) => "none".into(),
        }
    }

    pub fn open(&self) -> Result<Samples, Failure> {
        let (files, cache) = match &self.store {
            Store::Tokens(files) => (files.clone(), None),
            Store::Text(recipe) => (vec![recipe.token_file()], Some(Cache::open(recipe.clone())?)),
        };
        let reader = TokenReader::new(files, self.vocab);
        let extent = match cache {
            Some(_) => Extent::default(),
            None => Extent { tokens: reader.len(), complete: true, ..Extent::default() },
        };
        Ok(Samples { reader, cache, extent, order: self.order })
    }

    /// Loads the tokenizer, which ranks need only to generate.
    pub fn codec(&self) -> Result<Codec, Failure> {
        Codec::load(&self.tokenizer.clone()?, self.vocab)
    }
}

fn find_tokenizer(config: &Config, data: &Data, source: &Source) -> Result<Tokenizer, Failure> {
    let remedy = "set data.tokenizer to the path of a tokenizer.json, or to \"bytes\"";
    match data.tokenizer.as_str() {
        "bytes" => Ok(Tokenizer::Bytes),
        "model" => source
            .file("tokenizer.json")?
            .map(Tokenizer::File)
            .ok_or_else(|| source.lacks("data.tokenizer", "tokenizer.json", remedy)),
        path => {
            let path = Path::new(path);
            let file = if path.is_dir() { path.join("tokenizer.json") } else { path.into() };
            if !file.exists() {
                let problem = format!("{} does not exist; {remedy}", file.display());
                return Err(config.error("data.tokenizer", problem));
            }
            Ok(Tokenizer::File(file))
        }
    }
}

pub struct Samples {
    reader: TokenReader,
    cache: Option<Cache>,
    extent: Extent,
    order: Order,
}

impl Samples {
    /// Appends the `seq_len + 1` tokens of the run's `position`th sample (from 0), after
    /// shuffling and wrapping round. The same position always gives the same tokens.
    pub fn read(&mut self, position: u64, tokens: &mut Vec<i64>) -> Result<(), Failure> {
        let needed = self.order.tokens_needed(position);
        if let Some(cache) = self.cache.as_mut().filter(|_| !self.extent.covers(needed)) {
            self.extent = cache.wait_for(needed, None)?;
        }
        let seq_len = self.order.seq_len;
        let samples = self.extent.tokens.saturating_sub(1) / seq_len;
        let sample = self.order.sample_at(position, samples.max(1));
        self.reader.read(sample * seq_len, seq_len + 1, tokens)
    }
}

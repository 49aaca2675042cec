//! The corpus: files of text or tokens, read as one stream and cut into samples.

mod blocks;
mod cache;
mod entry;
mod files;
mod order;
mod pieces;
mod prepare;
mod read;
mod recipe;
mod summary;
#[cfg(test)]
mod tests;
mod threads;
mod tokens;
mod unpack;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::cache::Cache;
pub use self::files::select;
use self::order::Order;
pub use self::prepare::{HeadStart, Preparation};
use self::recipe::{Extent, Recipe};
use self::tokens::{TokenFile, TokenReader};
use super::tokenizer::{Codec, Tokenizer};
use crate::error::Failure;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Corpus {
    /// A hash of the files' names and sizes, which does not depend on their folder.
    pub files_fingerprint: u32,
    store: Store,
    /// The tokenizer, or why there is none. Token files train without it, so the error is deferred.
    tokenizer: Result<Tokenizer, Failure>,
    vocab: u64,
    order: Order,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Store {
    Tokens(Vec<TokenFile>),
    Text(Arc<Recipe>),
}

impl Corpus {
    /// A hash of the tokenizer's content, which does not depend on its path or host.
    pub fn tokenizer_fingerprint(&self) -> String {
        self.tokenizer.as_ref().map_or("none", |tokenizer| &tokenizer.fingerprint).into()
    }

    pub fn open(&self) -> Result<Samples, Failure> {
        let (files, cache) = match &self.store {
            Store::Tokens(files) => (files.clone(), None),
            Store::Text(recipe) => (vec![recipe.token_file()], Some(Cache::open(recipe.clone())?)),
        };
        let reader = TokenReader::new(files, self.vocab);
        let extent = if cache.is_some() { Extent::default() } else { Extent::whole(reader.len()) };
        Ok(Samples { reader, cache, extent, order: self.order })
    }

    /// Loads the tokenizer, which ranks need only to generate.
    pub fn codec(&self) -> Result<Codec, Failure> {
        self.tokenizer.clone()?.load(self.vocab)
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

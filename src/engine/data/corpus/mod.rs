//! The corpus: files of text or tokens, read as one stream and cut into samples, or chats.

mod blocks;
mod cache;
mod chats;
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
use serde_json::json;

use self::cache::Cache;
use self::chats::{ChatReader, ChatStore};
pub use self::chats::{ChatSizes, ChatToken, Fields as ChatFields};
pub use self::files::{Purpose, Selection, select};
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
    /// The samples of an epoch, unless the text is still being tokenised.
    pub samples: Option<u64>,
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
    Chats(ChatStore),
}

impl Corpus {
    /// A hash of the tokenizer's content, which does not depend on its path or host.
    pub fn tokenizer_fingerprint(&self) -> String {
        self.tokenizer.as_ref().map_or("none", |tokenizer| &tokenizer.fingerprint).into()
    }

    /// A hash of the chat template, if the samples depend on it.
    pub fn template_fingerprint(&self) -> Option<u32> {
        let template = self.chats().and(self.tokenizer.as_ref().ok()?.template.as_ref())?;
        Some(crc32c::crc32c(template.source.as_bytes()))
    }

    /// A hash of all that the samples depend on.
    pub fn fingerprint(&self) -> u32 {
        let tokens =
            (self.tokenizer_fingerprint(), self.template_fingerprint(), self.order.seq_len);
        crc32c::crc32c(json!((self.files_fingerprint, tokens)).to_string().as_bytes())
    }

    /// Loads the tokenizer, which ranks need only to generate.
    pub fn codec(&self) -> Result<Codec, Failure> {
        self.tokenizer.clone()?.load(self.vocab)
    }

    /// The tokens that make the model answer a user's message.
    pub fn chat_prompt(&self, message: &str) -> Result<Vec<i64>, Failure> {
        let (renderer, codec) = self.tokenizer.clone()?.load_for_chats(self.vocab)?;
        let chat = [json!({"role": "user", "content": message})];
        let text = renderer.render(&chat, &Default::default(), true).map_err(Failure::usage)?;
        codec.checked(codec.tokens(&text)?)
    }

    pub fn chats(&self) -> Option<&ChatSizes> {
        if let Store::Chats(store) = &self.store { Some(&store.sizes) } else { None }
    }

    /// The first chat that has a label, as stretches of text that are labels or are not.
    pub fn example(&self) -> Result<Vec<(String, bool)>, Failure> {
        let Store::Chats(store) = &self.store else { return Ok(Vec::new()) };
        let (reader, codec) = (store.open()?, self.codec()?);
        let mut all = (0..store.sizes.chats).map(|index| reader.read(index));
        let chat = all
            .find(|chat| !chat.as_ref().is_ok_and(Vec::is_empty))
            .transpose()?
            .unwrap_or_default();
        let stretch = |tokens: &[ChatToken]| {
            let ids: Vec<_> = tokens.iter().map(|token| token.id().into()).collect();
            (codec.decode(&ids), tokens[0].is_label())
        };
        Ok(chat.chunk_by(|a, b| a.is_label() == b.is_label()).map(stretch).collect())
    }

    pub fn open(&self) -> Result<Samples, Failure> {
        let (files, cache) = match &self.store {
            Store::Tokens(files) => (files.clone(), None),
            Store::Text(recipe) => (vec![recipe.token_file()], Some(Cache::open(recipe.clone())?)),
            Store::Chats(store) => {
                return Ok(Samples::Chats(Chats { reader: store.open()?, order: self.order }));
            }
        };
        let reader = TokenReader::new(files, self.vocab);
        let extent = if cache.is_some() { Extent::default() } else { Extent::whole(reader.len()) };
        Ok(Samples::Windows(Windows { reader, cache, extent, order: self.order }))
    }
}

pub enum Samples {
    Windows(Windows),
    Chats(Chats),
}

pub struct Chats {
    reader: ChatReader,
    order: Order,
}

impl Chats {
    /// The run's `position`th chat (from 0), after shuffling and wrapping round.
    pub fn read(&self, position: u64) -> Result<Vec<ChatToken>, Failure> {
        self.reader.read(self.order.sample_at(position, self.reader.count))
    }
}

/// Samples of equal length, from one stream of tokens.
pub struct Windows {
    reader: TokenReader,
    cache: Option<Cache>,
    extent: Extent,
    order: Order,
}

impl Windows {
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

//! Text to tokens and back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::text;
use crate::engine::inputs::bad_file;
use crate::failure::Failure;

pub const TOKENIZER_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tokenizer {
    Bytes,
    File(PathBuf),
}

pub struct Codec {
    /// `None` makes each byte a token.
    tokenizer: Option<tokenizers::Tokenizer>,
    vocab: u64,
}

impl Codec {
    pub(super) fn load(tokenizer: &Tokenizer, vocab: u64) -> Result<Self, Failure> {
        let Tokenizer::File(path) = tokenizer else { return Ok(Self { tokenizer: None, vocab }) };
        let refusal = |error| {
            let remedy = "use the tokenizer.json that a fast tokenizer's `save_pretrained` writes";
            bad_file(path, format!("is not a tokenizer ({error}); {remedy}"))
        };
        let json = text::read(path, TOKENIZER_BYTES)?;
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(refusal)?;
        // Many files are saved with these on, and either would change the corpus in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(refusal)?;
        Ok(Self { tokenizer: Some(tokenizer), vocab })
    }

    /// No special token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<i64>, Failure> {
        let tokens = self.tokens(text)?;
        match tokens.iter().find(|token| u64::from(**token) >= self.vocab) {
            Some(token) => Err(Failure::usage(self.beyond_vocabulary(*token))),
            None => Ok(tokens.into_iter().map(i64::from).collect()),
        }
    }

    /// A token that stands for no text becomes U+FFFD.
    pub fn decode(&self, tokens: &[i64]) -> String {
        let Some(tokenizer) = &self.tokenizer else {
            let bytes: Vec<_> = tokens.iter().map(|it| u8::try_from(*it).unwrap_or(0xff)).collect();
            return String::from_utf8_lossy(&bytes).into();
        };
        let tokens: Vec<_> = tokens.iter().map(|token| *token as u32).collect();
        let known = tokens.split(|token| tokenizer.id_to_token(*token).is_none());
        let texts: Vec<_> =
            known.map(|run| tokenizer.decode(run, false).unwrap_or_default()).collect();
        texts.join("\u{fffd}")
    }

    pub fn is_bytes(&self) -> bool {
        self.tokenizer.is_none()
    }

    pub(super) fn knows(&self, token: u32) -> bool {
        self.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.id_to_token(token).is_some())
    }

    /// Not yet checked against the vocabulary.
    pub(super) fn tokens(&self, text: &str) -> Result<Vec<u32>, Failure> {
        let Some(tokenizer) = &self.tokenizer else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = tokenizer.encode_fast(text, false).map_err(|error| {
            Failure::usage(format!("the tokenizer fails on this text ({error}); use another"))
        })?;
        Ok(encoding.get_ids().into())
    }

    /// Where in `text` its `index`th token starts.
    pub(super) fn offset(&self, text: &str, index: usize) -> usize {
        let encoding = self.tokenizer.as_ref().and_then(|it| it.encode(text, false).ok());
        encoding.and_then(|it| Some(it.get_offsets().get(index)?.0)).unwrap_or(index)
    }

    pub(super) fn beyond_vocabulary(&self, token: u32) -> String {
        format!(
            "token {token} ({:?}) is beyond the model's vocabulary of {}; \
             use the model's own tokenizer, or raise model.config.vocab_size",
            self.decode(&[token.into()]),
            self.vocab
        )
    }
}

//! Text to tokens and back.

use std::path::Path;

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{Encoding, Token};

use crate::config::text;
use crate::error::{Failure, bad_input};

pub const TOKENIZER_BYTES: u64 = 256 << 20;

pub struct Codec {
    /// `None` makes each byte a token.
    tokenizer: Option<tokenizers::Tokenizer>,
    vocab: u64,
    /// The special tokens that the tokenizer puts before a text, and after it.
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

impl Codec {
    /// Without a file, each byte is a token.
    pub(super) fn load(file: Option<&Path>, vocab: u64) -> Result<Self, Failure> {
        let Some(path) = file else {
            return Ok(Self { tokenizer: None, vocab, prefix: Vec::new(), suffix: Vec::new() });
        };
        let refusal = |error| {
            let remedy = "use the tokenizer.json that a fast tokenizer's `save_pretrained` writes";
            bad_input(path, format!("is not a tokenizer ({error}); {remedy}"))
        };
        let json = text::read(path, TOKENIZER_BYTES)?;
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(refusal)?;
        // A tokenizer saved with padding or truncation on would silently alter the corpus.
        tokenizer.with_padding(None).with_truncation(None).map_err(refusal)?;
        // Post-process one dummy token to learn which special tokens go before and after a text.
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, "a".into(), (0, 1))], 0);
        let framed = tokenizer.post_process(text, None, true).map_err(refusal)?;
        let mut sides = framed.get_ids().split(|token| *token == u32::MAX).map(<[u32]>::to_vec);
        let (prefix, suffix) = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
        Ok(Self { tokenizer: Some(tokenizer), vocab, prefix, suffix })
    }

    pub(super) fn split_like_gpt2(&mut self) {
        if let Some(tokenizer) = &mut self.tokenizer {
            tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        }
    }

    /// The tokens of a text that is to be continued: it gets the prefix, and not the suffix.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<i64>, Failure> {
        self.checked([self.prefix.clone(), self.tokens(text)?].concat())
    }

    /// Refuses tokens that are beyond the model's vocabulary.
    pub fn checked(&self, tokens: Vec<u32>) -> Result<Vec<i64>, Failure> {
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

    pub(super) fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.as_ref()?.token_to_id(token)
    }

    pub(super) fn name(&self, token: u32) -> Option<String> {
        self.tokenizer.as_ref()?.id_to_token(token)
    }

    /// Whether the token is one that was added to the vocabulary, as special tokens are.
    pub(super) fn is_added(&self, token: u32) -> bool {
        let added = self.tokenizer.as_ref().map(|it| it.get_added_vocabulary());
        added.is_some_and(|added| added.get_added_tokens_decoder().contains_key(&token))
    }

    /// Tokenises text, adding no special tokens and not checking against the model's vocabulary.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>, Failure> {
        let Some(tokenizer) = &self.tokenizer else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = tokenizer.encode_fast(text, false).map_err(|error| {
            Failure::usage(format!("the tokenizer fails on this text ({error}); use another"))
        })?;
        Ok(encoding.get_ids().into())
    }

    /// Where in `text` its `index`th token starts.
    pub fn offset(&self, text: &str, index: usize) -> usize {
        let encoding = self.tokenizer.as_ref().and_then(|it| it.encode(text, false).ok());
        encoding.and_then(|it| Some(it.get_offsets().get(index)?.0)).unwrap_or(index)
    }

    pub fn beyond_vocabulary(&self, token: u32) -> String {
        format!(
            "token {token} ({:?}) is beyond the model's vocabulary of {}; \
             use the model's own tokenizer, or raise model.config.vocab_size",
            self.decode(&[token.into()]),
            self.vocab
        )
    }
}

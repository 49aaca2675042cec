//! Cuts text into pieces that can be tokenised apart and still give the tokens of the whole.
//!
//! A piece is tokenised behind the end of the one before it, whose tokens are then dropped, so a
//! tokenizer that treats the start of its input specially never sees a false start. A cut is made
//! only at the end of a word, and only where the tokenizer itself shows that no token spans it.

use std::path::Path;

use super::codec::Codec;
use super::documents::Blocks;
use super::files::{DataFile, Format};
use crate::config::text::line_at;
use crate::engine::inputs::bad_line;
use crate::failure::Failure;

const PIECE_BYTES: usize = 1 << 15;
/// A tokenizer takes some hundred times its input in memory.
const MAX_PIECE_BYTES: usize = 4 << 20;
const CONTEXT_BYTES: usize = 256;

pub struct Piece<'a> {
    file: &'a DataFile,
    line: u64,
    /// The context, then the piece's own text.
    text: String,
    context: usize,
    ends_record: bool,
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        self.text.len() - self.context
    }

    /// Appends its tokens, `width` bytes each.
    pub fn encode(
        &self,
        codec: &Codec,
        vocab: u64,
        separator: u32,
        width: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Failure> {
        if codec.is_bytes() && vocab >= 256 {
            bytes.extend_from_slice(self.text.as_bytes());
            bytes.extend(self.ends_record.then_some(separator as u8));
            return Ok(());
        }
        let refusal = |offset: usize, problem: String| {
            let own = &self.text.as_bytes()[self.context..];
            let within = match self.file.format {
                Format::Text => line_at(own, offset.saturating_sub(self.context)) as u64 - 1,
                _ => 0,
            };
            bad_line(&self.file.path, self.line + within, problem)
        };
        let encode = |text| codec.tokens(text).map_err(|failure| refusal(0, failure.message));
        let mut tokens = encode(&self.text)?;
        let before =
            if self.context == 0 { Vec::new() } else { encode(&self.text[..self.context])? };
        if !tokens.starts_with(&before) {
            return Err(uncuttable(&self.file.path, self.line));
        }
        tokens.drain(..before.len());
        tokens.extend(self.ends_record.then_some(separator));
        if let Some(at) = tokens.iter().position(|it| u64::from(*it) >= vocab) {
            let offset = codec.offset(&self.text, before.len() + at);
            return Err(refusal(offset, codec.beyond_vocabulary(tokens[at])));
        }
        for token in tokens {
            bytes.extend_from_slice(&token.to_le_bytes()[..width]);
        }
        Ok(())
    }
}

/// The pieces of one file. The same file always gives the same pieces.
pub struct Pieces<'a> {
    file: &'a DataFile,
    codec: &'a Codec,
    blocks: Blocks,
    /// Text up to `start` has been handed out, and is kept as context.
    text: String,
    start: usize,
    line: u64,
    /// Whether `text` holds the end of its record or file.
    whole: bool,
}

impl<'a> Pieces<'a> {
    pub fn open(file: &'a DataFile, field: &str, codec: &'a Codec) -> Result<Self, Failure> {
        let blocks = Blocks::open(file, field)?;
        Ok(Self { file, codec, blocks, text: String::new(), start: 0, line: 1, whole: false })
    }

    pub fn read(&mut self) -> Result<Option<Piece<'a>>, Failure> {
        let mut reach = PIECE_BYTES;
        let end = loop {
            self.fill(reach + CONTEXT_BYTES)?;
            if self.text.len() < self.start + reach + CONTEXT_BYTES {
                break self.text.len();
            }
            if let Some(cut) = self.cut_before(self.start + reach)? {
                break cut;
            }
            reach *= 2;
            if reach > MAX_PIECE_BYTES {
                return Err(uncuttable(&self.file.path, self.line));
            }
        };
        if end == self.start {
            return Ok(None);
        }
        let (from, last) = (self.context_of(self.start), end == self.text.len());
        let plain = self.file.format == Format::Text;
        let piece = Piece {
            file: self.file,
            line: self.line,
            text: self.text[from..end].into(),
            context: self.start - from,
            ends_record: last && !plain,
        };
        if plain {
            self.line += self.text[self.start..end].matches('\n').count() as u64;
        }
        self.start = end;
        if last {
            (self.text, self.start, self.whole) = (String::new(), 0, false);
        }
        Ok(Some(piece))
    }

    fn fill(&mut self, bytes: usize) -> Result<(), Failure> {
        while !self.whole && self.text.len() < self.start + bytes {
            let Some(block) = self.blocks.read()? else {
                self.whole = true;
                break;
            };
            if self.file.format != Format::Text {
                (self.text, self.line, self.whole) = (block.text, block.line, true);
                break;
            }
            let spent = self.context_of(self.start);
            self.text.drain(..spent);
            self.start -= spent;
            // As Python reads a text file. Bytes are taken as they are.
            if !self.codec.is_bytes() && block.text.contains('\r') {
                self.text.push_str(&block.text.replace("\r\n", "\n").replace('\r', "\n"));
            } else {
                self.text.push_str(&block.text);
            }
        }
        Ok(())
    }

    fn context_of(&self, cut: usize) -> usize {
        let length = if self.codec.is_bytes() { 0 } else { CONTEXT_BYTES };
        self.text.ceil_char_boundary(cut.saturating_sub(length))
    }

    fn cut_before(&self, limit: usize) -> Result<Option<usize>, Failure> {
        let limit = self.text.floor_char_boundary(limit);
        if self.codec.is_bytes() {
            return Ok(Some(limit));
        }
        let text = &self.text[self.start..limit];
        let word_ends: [fn(char, char) -> bool; 3] = [
            |last, next| last.is_alphanumeric() && next.is_whitespace(),
            |last, next| last.is_alphanumeric() && !next.is_alphanumeric(),
            |last, next| !last.is_whitespace() && next.is_whitespace(),
        ];
        for ends_word in word_ends {
            let pairs = text.char_indices().rev().zip(text.chars().rev().skip(1));
            let cuts = pairs.filter(|((_, next), last)| ends_word(*last, *next));
            for cut in cuts.map(|((at, _), _)| self.start + at).take(64) {
                let from = self.context_of(cut);
                let to = self.text.floor_char_boundary(cut + CONTEXT_BYTES);
                let encode = |end| {
                    let tokens = self.codec.tokens(&self.text[from..end]);
                    tokens.map_err(|failure| bad_line(&self.file.path, self.line, failure))
                };
                if encode(to)?.starts_with(&encode(cut)?) {
                    return Ok(Some(cut));
                }
            }
        }
        Ok(None)
    }
}

fn uncuttable(path: &Path, line: u64) -> Failure {
    let problem = "from here on, the tokenizer finds no safe break between words within 4 MiB; \
        add line breaks, or tokenise the text yourself into a .npy file";
    bad_line(path, line, problem)
}

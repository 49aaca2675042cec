//! Cuts text into pieces that can be tokenised apart and still give the tokens of the whole.
//!
//! Each piece is tokenised with the previous piece's tail as context, whose tokens are then
//! dropped, so a tokenizer that treats the start of its input specially never sees a false start. A
//! cut is made only at the end of a word, and only where the tokenizer itself shows that no token
//! spans it.

use super::files::{DataFile, Kind};
use super::read::Reader;
use crate::config::text::line_at;
use crate::engine::data::Codec;
use crate::error::{Failure, bad_input, bad_line};

const PIECE_BYTES: usize = 1 << 15;
/// The limit on a piece's size, since a tokenizer needs some hundred times its input in memory.
const MAX_PIECE_BYTES: usize = 4 << 20;
const CONTEXT_BYTES: usize = 256;

pub struct Piece<'a> {
    file: &'a DataFile,
    line: Option<u64>,
    /// The context, then the piece's own text.
    text: String,
    context: usize,
    starts_record: bool,
    pub ends_record: bool,
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        self.text.len() - self.context
    }

    /// Whether this piece stands for a record without text, which is only counted.
    pub fn is_skipped(&self) -> bool {
        self.text.is_empty()
    }
}

/// Turns pieces into tokens of `width` bytes each.
pub struct Encoder<'a> {
    codec: &'a Codec,
    vocab: u64,
    pub width: usize,
    /// What follows a record: the tokenizer's suffix, which ends with the end token.
    record_end: Vec<u32>,
}

impl<'a> Encoder<'a> {
    /// Without an `end` token, a record ends with a newline.
    pub fn new(
        codec: &'a Codec,
        end: Option<u32>,
        vocab: u64,
        width: usize,
    ) -> Result<Self, Failure> {
        let end = if end.is_some() { end } else { codec.tokens("\n")?.pop() };
        let mut record_end = codec.suffix.clone();
        record_end.extend(end.filter(|end| codec.suffix.last() != Some(end)));
        Ok(Self { codec, vocab, width, record_end })
    }

    pub fn encode(&self, piece: &Piece, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        let Self { codec, vocab, .. } = *self;
        if piece.is_skipped() {
            return Ok(());
        }
        let prefix = if piece.starts_record { &codec.prefix[..] } else { &[] };
        let suffix = if piece.ends_record { &self.record_end[..] } else { &[] };
        if codec.is_bytes() && vocab >= 256 {
            bytes.extend_from_slice(piece.text.as_bytes());
            bytes.extend(suffix.iter().map(|token| *token as u8));
            return Ok(());
        }
        let refusal = |offset: usize, problem: String| {
            let own = &piece.text.as_bytes()[piece.context..];
            let within = match piece.file.kind() {
                Kind::Text => line_at(own, offset.saturating_sub(piece.context)) - 1,
                _ => 0,
            };
            fault(piece.file, piece.line.map(|line| line + within), problem)
        };
        let encode = |text| codec.tokens(text).map_err(|failure| refusal(0, failure.message));
        let tokens = encode(&piece.text)?;
        let before =
            if piece.context == 0 { Vec::new() } else { encode(&piece.text[..piece.context])? };
        let own =
            tokens.strip_prefix(&before[..]).ok_or_else(|| uncuttable(piece.file, piece.line))?;
        for (at, token) in prefix.iter().chain(own).chain(suffix).enumerate() {
            if u64::from(*token) >= vocab {
                let offset = codec.offset(&piece.text, before.len() + at);
                return Err(refusal(offset, codec.beyond_vocabulary(*token)));
            }
            bytes.extend_from_slice(&token.to_le_bytes()[..self.width]);
        }
        Ok(())
    }
}

/// The pieces of one file, or of a block's share of it. The same text always gives the same pieces.
pub struct Pieces<'a> {
    file: &'a DataFile,
    codec: &'a Codec,
    pub reader: Box<dyn Reader>,
    /// Buffered text. The part before `start` has been handed out, and is kept as context.
    text: String,
    start: usize,
    line: Option<u64>,
    /// Whether `text` holds the end of its record or file.
    whole: bool,
    starts_record: bool,
    ends_record: bool,
}

impl<'a> Pieces<'a> {
    pub fn new(file: &'a DataFile, reader: Box<dyn Reader>, codec: &'a Codec) -> Self {
        let (text, start, line) = (String::new(), 0, None);
        let (whole, starts_record, ends_record) = (false, false, false);
        Self { file, codec, reader, text, start, line, whole, starts_record, ends_record }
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
                return Err(uncuttable(self.file, self.line));
            }
        };
        if end == self.start && !self.ends_record {
            return Ok(None);
        }
        let (from, last) = (self.context_of(self.start), end == self.text.len());
        let piece = Piece {
            file: self.file,
            line: self.line,
            text: self.text[from..end].into(),
            context: self.start - from,
            starts_record: std::mem::take(&mut self.starts_record),
            ends_record: last && std::mem::take(&mut self.ends_record),
        };
        if let Some(line) = self.line.as_mut().filter(|_| self.file.kind() == Kind::Text) {
            *line += self.text[self.start..end].matches('\n').count() as u64;
        }
        self.start = end;
        if last {
            (self.text, self.start, self.whole) = (String::new(), 0, false);
        }
        Ok(Some(piece))
    }

    fn fill(&mut self, bytes: usize) -> Result<(), Failure> {
        while !self.whole && self.text.len() < self.start + bytes {
            let Some(passage) = self.reader.read()? else {
                self.whole = true;
                break;
            };
            if self.file.kind() == Kind::Records {
                (self.text, self.line, self.whole) = (passage.text, passage.line, true);
                (self.starts_record, self.ends_record) =
                    (passage.starts_record, passage.ends_record);
                break;
            }
            self.line = self.line.or(passage.line);
            let spent = self.context_of(self.start);
            self.text.drain(..spent);
            self.start -= spent;
            // Normalise line ends as Python's text mode does, except for the byte tokenizer.
            if !self.codec.is_bytes() && passage.text.contains('\r') {
                self.text.push_str(&passage.text.replace("\r\n", "\n").replace('\r', "\n"));
            } else {
                self.text.push_str(&passage.text);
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
                    tokens.map_err(|failure| fault(self.file, self.line, failure.message))
                };
                if encode(to)?.starts_with(&encode(cut)?) {
                    return Ok(Some(cut));
                }
            }
        }
        Ok(None)
    }
}

fn fault(file: &DataFile, line: Option<u64>, problem: String) -> Failure {
    match line {
        Some(line) => bad_line(&file.path, line, problem),
        None => bad_input(&file.path, problem),
    }
}

fn uncuttable(file: &DataFile, line: Option<u64>) -> Failure {
    let problem = "the tokenizer finds no safe break between words within 4 MiB of text; \
        add line breaks, or tokenise the text yourself into a .npy file";
    fault(file, line, problem.into())
}

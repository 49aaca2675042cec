//! How a corpus of text becomes the stream of tokens in the cache.

use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::entry::Entry;
use super::files::DataFile;
use super::pieces::{Encoder, Piece, Pieces};
use super::read::{self, OpenFile};
use super::summary::Records;
use super::threads::{cores, in_threads};
use super::tokens::{Dtype, TokenFile};
use crate::engine::data::tokenizer::Tokenizer;
use crate::error::Failure;

const BATCH_BYTES_PER_THREAD: usize = 1 << 17;

/// How much of the token stream has been written to the cache.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Extent {
    pub tokens: u64,
    pub complete: bool,
    pub records: Records,
    /// How many of the recipe's `input_bytes` have been read.
    pub input: u64,
    /// Where the next writer resumes: the part, and how many of its pieces are done.
    resume: (u64, u64),
}

impl Extent {
    pub fn whole(tokens: u64) -> Self {
        Self { tokens, complete: true, ..Self::default() }
    }

    pub fn covers(&self, tokens: u64) -> bool {
        self.complete || self.tokens >= tokens
    }
}

/// All that a writer needs to make the token stream. The stream consists of parts, which are the
/// files in order or else the shuffled blocks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub files: Vec<DataFile>,
    pub blocks: Option<Blocks>,
    tokenizer: Tokenizer,
    field: String,
    vocab: u64,
    pub entry: Entry,
    /// The tokens that the whole run needs; a writer goes no further unless asked.
    pub goal: u64,
}

impl Recipe {
    pub fn new(
        files: Vec<DataFile>,
        blocks: Option<Blocks>,
        tokenizer: Tokenizer,
        field: &str,
        vocab: u64,
        goal: u64,
    ) -> Result<Self, Failure> {
        let order = blocks.as_ref().map(|blocks| (blocks.size, blocks.seed));
        let settings = format!("{field:?} {vocab} {} {order:?}", tokenizer.fingerprint);
        let entry = Entry::new(&files, &settings)?;
        Ok(Self { files, blocks, tokenizer, field: field.into(), vocab, entry, goal })
    }

    /// The cache entries that a writer depends on.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.blocks.iter().map(|blocks| &blocks.text.entry).chain([&self.entry])
    }

    pub fn input_bytes(&self) -> u64 {
        let of_files = || self.files.iter().map(|file| file.bytes).sum();
        self.blocks.as_ref().map_or_else(of_files, Blocks::bytes)
    }

    pub fn token_file(&self) -> TokenFile {
        let width = match self.vocab {
            _ if self.tokenizer.is_bytes() => 1,
            ..=0x1_0000 => 2,
            _ => 4,
        };
        let path = self.entry.path("tokens");
        TokenFile { path, dtype: Dtype::unsigned(width), header: 0, tokens: u64::MAX }
    }

    pub fn extent(&self) -> Extent {
        let extent: Extent = self.entry.state().unwrap_or_default();
        let file = self.token_file();
        let stored = file.path.metadata().map_or(0, |it| it.len()) / file.dtype.width as u64;
        if stored >= extent.tokens { extent } else { Extent::default() }
    }

    /// Tokenises up to the goal; the caller must hold the writer's lock. A reader is waiting for
    /// the first `urgent` tokens, so those use every core.
    pub fn write(&self, urgent: u64) -> Result<(), Failure> {
        let mut extent = self.extent();
        let goal = self.goal.max(urgent);
        if extent.covers(goal) {
            return Ok(());
        }
        let codec = self.tokenizer.load(self.vocab)?;
        let end = self.tokenizer.end.as_ref().map(|(token, _)| *token);
        let encoder = Encoder::new(&codec, end, self.vocab, self.token_file().dtype.width)?;
        let (mut batch, mut batch_bytes, cores) = (Vec::new(), 0, cores());
        let (first_part, done) = extent.resume;
        let mut earlier_input: u64 = (0..first_part).map(|part| self.part_bytes(part)).sum();
        for part in first_part..self.parts() {
            let (mut count, mut input) = (0, earlier_input);
            for (file, reader) in self.open_part(part)? {
                let mut pieces = Pieces::new(file, reader, &codec);
                while let Some(piece) = pieces.read()? {
                    count += 1;
                    if part == first_part && count <= done {
                        continue;
                    }
                    batch_bytes += piece.len() + size_of::<Piece>();
                    batch.push(piece);
                    let threads = if extent.tokens < urgent { cores } else { cores.div_ceil(4) };
                    if batch_bytes >= threads * BATCH_BYTES_PER_THREAD {
                        extent.resume = (part, count);
                        extent.input = input + pieces.reader.position();
                        self.append(&batch, &encoder, threads, &mut extent)?;
                        (batch, batch_bytes) = (Vec::new(), 0);
                        if extent.covers(goal) {
                            return Ok(());
                        }
                    }
                }
                input += pieces.reader.position();
            }
            earlier_input += self.part_bytes(part);
        }
        (extent.complete, extent.input) = (true, earlier_input);
        self.append(&batch, &encoder, cores, &mut extent)
    }

    fn parts(&self) -> u64 {
        self.blocks.as_ref().map_or(self.files.len() as u64, Blocks::count)
    }

    fn part_bytes(&self, part: u64) -> u64 {
        self.blocks.as_ref().map_or_else(|| self.files[part as usize].bytes, |blocks| blocks.size)
    }

    /// Opens a reader for each file in a part, since a block may span several files.
    fn open_part(&self, part: u64) -> Result<Vec<OpenFile<'_>>, Failure> {
        let Some(blocks) = &self.blocks else {
            let file = &self.files[part as usize];
            return Ok(vec![(file, read::open(file, &self.field)?)]);
        };
        blocks.open(part, &self.files)
    }

    fn append(
        &self,
        batch: &[Piece],
        encoder: &Encoder,
        threads: usize,
        extent: &mut Extent,
    ) -> Result<(), Failure> {
        let encode = |pieces: &[Piece]| {
            let mut bytes = Vec::new();
            pieces.iter().try_for_each(|piece| encoder.encode(piece, &mut bytes)).and(Ok(bytes))
        };
        let bytes =
            in_threads(batch.chunks(batch.len().div_ceil(threads).max(1)), encode)?.concat();
        let offset = extent.tokens * encoder.width as u64;
        extent.tokens += (bytes.len() / encoder.width) as u64;
        for piece in batch.iter().filter(|piece| piece.ends_record) {
            extent.records.count(!piece.is_skipped());
        }
        if extent.tokens == 0 {
            extent.records.require_text(&self.files[0], &self.field, extent.complete)?;
        }
        let store = || {
            self.entry.open("tokens")?.write_all_at(&bytes, offset)?;
            self.entry.set_state(extent)
        };
        store().map_err(|error| self.entry.failure(error))
    }
}

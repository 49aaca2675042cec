//! Makes the chosen files ready for the first step, and logs what they hold.

use std::sync::Arc;

use super::blocks::Blocks;
use super::cache::Cache;
use super::chats::{ChatStore, Fields};
use super::files::{DataFile, Kind, Purpose, Selection};
use super::order::Order;
use super::recipe::{Extent, Recipe};
use super::summary::{self, Records, counted};
use super::threads::in_threads;
use super::tokens::{TokenFile, TokenReader};
use super::unpack::Unpacked;
use super::{Corpus, Store, read};
use crate::config::{Config, Data};
use crate::engine::data::OnEvent;
use crate::engine::data::tokenizer::Tokenizer;
use crate::error::Failure;
use crate::units;

/// How much is done before training starts: a few seconds' work. A change to these or to the
/// blocks' size changes the shuffled order, and so what a resumed run reads.
#[derive(Clone, Copy)]
pub struct HeadStart {
    /// Up to this much text, a shuffled corpus is tokenised whole.
    pub whole_bytes: u64,
    /// For any other text corpus, this many tokens are made before training starts.
    pub tokens: u64,
}

impl HeadStart {
    pub fn of(tokenizer: &Result<Tokenizer, Failure>) -> Self {
        match tokenizer.as_ref().is_ok_and(Tokenizer::is_bytes) {
            true => Self { whole_bytes: 64 << 20, tokens: 1 << 26 },
            false => Self { whole_bytes: 16 << 20, tokens: 1 << 20 },
        }
    }
}

/// The size of a shuffled block, about 16 samples. Smaller blocks mix better, and larger ones leave
/// fewer samples that span two blocks.
fn block_bytes(seq_len: u64) -> u64 {
    (64 * seq_len).clamp(16 << 10, 16 << 20)
}

/// The first window has at least this many samples, so that it takes some 64 blocks.
const LEAST_WINDOW: u64 = 1024;
/// How many tokens of a pre-tokenised corpus are checked against the vocabulary before training.
const CHECKED_TOKENS: u64 = 1 << 20;

/// Where the samples are, and their number if that is known.
type Stored = (Store, Option<u64>);

pub struct Preparation<'a> {
    pub config: &'a Config,
    pub data: &'a Data,
    pub purpose: Purpose,
    pub vocab: u64,
    pub head_start: HeadStart,
    pub on_event: &'a OnEvent,
}

impl Preparation<'_> {
    pub fn corpus(
        &self,
        selection: Selection,
        chats: Option<Fields>,
        tokenizer: Result<Tokenizer, Failure>,
    ) -> Result<Corpus, Failure> {
        let names = summary::files(&selection.root, &selection.files);
        let name =
            |file: &DataFile| file.path.file_name().unwrap_or_default().display().to_string();
        let listing: String =
            selection.files.iter().map(|file| format!("{} {}\n", name(file), file.bytes)).collect();
        let files_fingerprint = crc32c::crc32c(listing.as_bytes());
        let seed = self.data.shuffle.then_some(self.config.train.seed);
        let mut order = Order { seq_len: self.data.seq_len.into(), seed, first_window: u64::MAX };
        let (store, samples) = match chats {
            Some(fields) => self.chats(&selection.files, &fields, &names, &tokenizer.clone()?)?,
            None if selection.holds_tokens() => self.tokens(&selection.files, &names)?,
            None => self.text(selection.files, &names, tokenizer.clone()?, &mut order)?,
        };
        Ok(Corpus { files_fingerprint, samples, store, tokenizer, vocab: self.vocab, order })
    }

    fn chats(
        &self,
        files: &[DataFile],
        fields: &Fields,
        names: &str,
        tokenizer: &Tokenizer,
    ) -> Result<Stored, Failure> {
        let seq_len = self.data.seq_len;
        let store = ChatStore::write(files, fields, tokenizer, self.vocab, seq_len, self.on_event)?;
        let (sizes, path) = (store.sizes, self.data.path.display());
        if sizes.labels == 0 {
            let problem = match sizes.cut {
                0 => format!(
                    "no chat of {path} has a message whose role is \"assistant\" and that the chat template shows, so there is nothing to learn"
                ),
                _ => format!(
                    "no chat of {path} has an answer within its first {seq_len} tokens; raise data.seq_len"
                ),
            };
            return Err(self.purpose.error(self.config, problem));
        }
        self.log(format!("{names}, {}", sizes.describe(seq_len)));
        Ok((Store::Chats(store), Some(sizes.chats)))
    }

    fn tokens(&self, files: &[DataFile], names: &str) -> Result<Stored, Failure> {
        let describe = |file| TokenFile::describe(file, &self.data.dtype, self.vocab);
        let files: Vec<_> = files.iter().map(describe).collect::<Result<_, _>>()?;
        let mut reader = TokenReader::new(files.clone(), self.vocab);
        reader.read(0, reader.len().min(CHECKED_TOKENS), &mut Vec::new())?;
        self.require_sample(reader.len())?;
        self.log(format!("{names}, {}", counted(reader.len(), "token")));
        Ok((Store::Tokens(files), Some(self.samples(reader.len()))))
    }

    fn text(
        &self,
        files: Vec<DataFile>,
        names: &str,
        tokenizer: Tokenizer,
        order: &mut Order,
    ) -> Result<Stored, Failure> {
        let (field, train) = (&self.data.field, &self.config.train);
        let window = self.head_start.tokens.div_ceil(order.seq_len);
        let mut blocks = None;
        match order.seed {
            None => order.first_window = window,
            Some(_) if is_short(&files, field, self.head_start.whole_bytes)? => {}
            Some(seed) => {
                order.first_window = window.max(LEAST_WINDOW);
                let text = Unpacked::new(&files, field, self.on_event)?;
                blocks = Some(Blocks::new(text, block_bytes(order.seq_len), seed));
            }
        }
        let first = order.first_window.saturating_mul(order.seq_len).saturating_add(1);
        // Epochs and validation both need the number of samples.
        let is_whole = train.epochs.is_some() || self.purpose == Purpose::Validation;
        let first = if is_whole { u64::MAX } else { first };
        let samples = train.steps.saturating_mul(train.global_batch.into());
        let goal = order.tokens_needed(samples - 1).max(first);
        let end =
            tokenizer.end.as_ref().map_or("a newline".into(), |(_, name)| format!("{name:?}"));
        let recipe = Arc::new(Recipe::new(files, blocks, tokenizer, field, self.vocab, goal)?);
        let mut cache = Cache::open(recipe.clone())?;
        let extent = cache.wait_for(first, Some(self.on_event))?;
        self.require_sample(extent.tokens)?;
        self.log(format!("{names}, {}", contents(&recipe, &extent)));
        if recipe.files[0].kind() == Kind::Records {
            self.log(format!("each record ends with {end}"));
        }
        let (on_event, store) = (self.on_event.clone(), Store::Text(recipe.clone()));
        cache.after_writing(move |later| {
            if later.complete != extent.complete || later.records.skipped > extent.records.skipped {
                Purpose::Training.log(&on_event, contents(&recipe, &later));
            }
        });
        Ok((store, extent.complete.then(|| self.samples(extent.tokens))))
    }

    fn samples(&self, tokens: u64) -> u64 {
        (tokens - 1) / u64::from(self.data.seq_len)
    }

    fn log(&self, line: String) {
        self.purpose.log(self.on_event, line);
    }

    fn require_sample(&self, tokens: u64) -> Result<(), Failure> {
        let needed = u64::from(self.data.seq_len) + 1;
        if tokens >= needed {
            return Ok(());
        }
        let problem = format!(
            "{} has {tokens} tokens, and one sample takes seq_len + 1 = {needed}; \
             add text or lower data.seq_len",
            self.data.path.display()
        );
        Err(self.purpose.error(self.config, problem))
    }
}

/// Whether the files hold at most `limit` bytes of text. Their sizes do not tell, since they may
/// be compressed or have other fields.
fn is_short(files: &[DataFile], field: &str, limit: u64) -> Result<bool, Failure> {
    let measure = |()| {
        let (mut bytes, mut records) = (0, Records::default());
        for file in files {
            let mut reader = read::open(file, field)?;
            while let Some(passage) = reader.read()? {
                bytes += passage.text.len() as u64;
                if bytes > limit {
                    return Ok(false);
                }
                records.count(!passage.text.is_empty());
                records.require_text(&files[0], field, false)?;
            }
        }
        Ok(true)
    };
    Ok(in_threads([()], measure)?[0])
}

/// The records and tokens of a corpus of text, as far as they are known.
fn contents(recipe: &Recipe, extent: &Extent) -> String {
    let share = extent.input.max(1) as f64 / recipe.input_bytes().max(1) as f64;
    let total = |so_far: u64, noun: &str| match extent.complete {
        true => counted(so_far, noun),
        false => {
            let estimate = (so_far as f64 / share.min(1.0)) as u64;
            format!("about {} {noun}s (estimated)", units::count(estimate))
        }
    };
    let known = recipe.blocks.as_ref().map(|blocks| blocks.records());
    let Records { taken, skipped } = known.unwrap_or(extent.records);
    let mut words = total(extent.tokens, "token");
    if taken > 0 {
        let records =
            if known.is_some() { counted(taken, "record") } else { total(taken, "record") };
        words = format!("{records}, {words}");
    }
    if skipped > 0 {
        let so_far = if known.is_some() || extent.complete { "" } else { " so far" };
        words += &format!("; skipped {} without text{so_far}", counted(skipped, "record"));
    }
    words
}

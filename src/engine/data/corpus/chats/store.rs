//! Tokenised chats in the user's cache: one file of tokens, and one of the offsets between chats.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::labels::{ChatToken, Labeller};
use super::record::Fields;
use crate::engine::data::OnEvent;
use crate::engine::data::corpus::entry::Entry;
use crate::engine::data::corpus::files::DataFile;
use crate::engine::data::corpus::read::Record;
use crate::engine::data::corpus::summary::counted;
use crate::engine::data::corpus::threads::{cores, in_threads};
use crate::engine::data::tokenizer::{ChatTemplate, Tokenizer};
use crate::error::{Failure, bad_line};
use crate::protocol::{Event, Progress};

const RECORDS_PER_THREAD: usize = 128;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ChatSizes {
    pub chats: u64,
    /// The inputs of all chats, which are their tokens but the last.
    pub tokens: u64,
    pub labels: u64,
    /// The sum of the squares of the chats' lengths, on which the cost of attention depends.
    pub pairs: f64,
    pub longest: u64,
    pub most_labels: u64,
    pub cut: u64,
    unlabelled: u64,
    skipped: u64,
}

impl ChatSizes {
    fn add(&mut self, chat: &[ChatToken], is_cut: bool) {
        let inputs = chat.len().saturating_sub(1) as u64;
        let labels = chat.iter().filter(|token| token.is_label()).count() as u64;
        self.chats += 1;
        self.tokens += inputs;
        self.labels += labels;
        self.pairs += (inputs * inputs) as f64;
        (self.longest, self.most_labels) = (self.longest.max(inputs), self.most_labels.max(labels));
        self.cut += u64::from(is_cut);
        self.unlabelled += u64::from(labels == 0);
    }

    pub fn describe(&self, seq_len: u32) -> String {
        let [chats, tokens, labels] =
            [(self.chats, "chat"), (self.tokens, "token"), (self.labels, "label")]
                .map(|(count, noun)| counted(count, noun));
        let mut text = format!(
            "{chats}, {tokens}, {labels}; cut {} at {} tokens",
            counted(self.cut, "chat"),
            seq_len + 1
        );
        if self.unlabelled > 0 {
            text += &format!("; nothing to learn in {}", counted(self.unlabelled, "chat"));
        }
        if self.skipped > 0 {
            text += &format!("; skipped {} without an answer", counted(self.skipped, "record"));
        }
        text
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChatStore {
    entry: Entry,
    pub sizes: ChatSizes,
}

pub struct ChatReader {
    pub count: u64,
    entry: Entry,
    tokens: File,
    offsets: File,
    _claim: File,
}

impl ChatStore {
    /// Tokenises all chats, unless the cache has them.
    pub fn write(
        files: &[DataFile],
        fields: &Fields,
        tokenizer: &Tokenizer,
        vocab: u64,
        seq_len: u32,
        on_event: &OnEvent,
    ) -> Result<Self, Failure> {
        let (renderer, codec) = tokenizer.load_for_chats(vocab)?;
        let today = tokenizer.template.as_ref().and_then(ChatTemplate::date_shown);
        let entry =
            Entry::new(files, &format!("{fields:?} {vocab} {seq_len} {tokenizer:?} {today:?}"))?;
        let _claim = entry.claim()?;
        let _lock = entry
            .open("writer")
            .and_then(|it| it.lock().and(Ok(it)))
            .map_err(|it| entry.failure(it))?;
        if let Some(sizes) = entry.state().filter(|_| entry.path("tokens").exists()) {
            return Ok(Self { entry, sizes });
        }
        let labeller = Labeller { renderer, codec, most_tokens: seq_len as usize + 1 };
        let mut store = Self { entry, sizes: ChatSizes::default() };
        store.sizes = in_threads([()], |()| store.fill(files, fields, &labeller, on_event))?[0];
        store.entry.set_state(&store.sizes).map_err(|error| store.entry.failure(error))?;
        Ok(store)
    }

    fn fill(
        &self,
        files: &[DataFile],
        fields: &Fields,
        labeller: &Labeller,
        on_event: &OnEvent,
    ) -> Result<ChatSizes, Failure> {
        let failure = |error| self.entry.failure(error);
        let create =
            |name| File::create(self.entry.path(name)).map(BufWriter::new).map_err(failure);
        let (mut tokens, mut offsets) = (create("tokens")?, create("offsets")?);
        let (mut sizes, mut end, cores) = (ChatSizes::default(), 0_u64, cores());
        offsets.write_all(&end.to_le_bytes()).map_err(failure)?;
        for file in files {
            let label = |(line, record): &Record| {
                let labelled = fields
                    .chat(record)
                    .and_then(|chat| chat.map(|it| labeller.tokens(&it)).transpose());
                labelled.map_err(|why| {
                    bad_line(&file.path, *line, format!("{why}; mend or drop the record"))
                })
            };
            let mut records = fields.records(file)?.peekable();
            while records.peek().is_some() {
                let batch: Vec<_> =
                    records.by_ref().take(cores * RECORDS_PER_THREAD).collect::<Result<_, _>>()?;
                let shares = batch.chunks(batch.len().div_ceil(cores));
                let chats = in_threads(shares, |share| {
                    share.iter().map(label).collect::<Result<Vec<_>, _>>()
                })?;
                for chat in chats.into_iter().flatten() {
                    let Some((chat, is_cut)) = chat else {
                        sizes.skipped += 1;
                        continue;
                    };
                    sizes.add(&chat, is_cut);
                    end += 4 * chat.len() as u64;
                    chat.iter()
                        .try_for_each(|it| tokens.write_all(&it.0.to_le_bytes()))
                        .map_err(failure)?;
                    offsets.write_all(&end.to_le_bytes()).map_err(failure)?;
                }
                if records.peek().is_some() {
                    on_event(Event::Progress(Progress {
                        label: "tokenising chats".into(),
                        done: end,
                        total: None,
                    }));
                }
            }
        }
        tokens.flush().and(offsets.flush()).map_err(failure)?;
        Ok(sizes)
    }

    pub fn open(&self) -> Result<ChatReader, Failure> {
        let (entry, _claim) = (self.entry.clone(), self.entry.claim()?);
        let open = |name| File::open(entry.path(name)).map_err(|error| entry.failure(error));
        let (tokens, offsets) = (open("tokens")?, open("offsets")?);
        Ok(ChatReader { count: self.sizes.chats, entry, tokens, offsets, _claim })
    }
}

impl ChatReader {
    pub fn read(&self, index: u64) -> Result<Vec<ChatToken>, Failure> {
        let read = || -> io::Result<_> {
            let mut ends = [[0; 8]; 2];
            self.offsets.read_exact_at(ends.as_flattened_mut(), 8 * index)?;
            let [start, end] = ends.map(u64::from_le_bytes);
            let mut words = vec![[0; 4]; end.saturating_sub(start) as usize / 4];
            self.tokens.read_exact_at(words.as_flattened_mut(), start)?;
            Ok(words.into_iter().map(|word| ChatToken(u32::from_le_bytes(word))).collect())
        };
        read().map_err(|error| self.entry.failure(error))
    }
}

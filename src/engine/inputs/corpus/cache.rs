//! Tokenised text in the user's cache. It only ever grows, so it can be read while it is written.
//!
//! Whoever needs tokens that are not there yet, supervisor or rank, takes the lock and writes
//! them; everyone else waits. So a writer that dies is replaced, and its error is met again by
//! the process that depends on it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::codec::{Codec, TOKENIZER_BYTES, Tokenizer};
use super::files::DataFile;
use super::pieces::{Piece, Pieces};
use super::tokens::{Dtype, TokenFile};
use crate::config::{cache_dir, cache_failure, text};
use crate::engine::inputs::{ModelSpec, OnEvent, unreadable};
use crate::failure::Failure;
use crate::protocol::{Event, Progress};

/// Raise it whenever the same files would give other pieces or tokens.
const VERSION: u32 = 1;
const BATCH_BYTES_PER_THREAD: usize = 1 << 17;
const UNUSED_LIFETIME: Duration = Duration::from_secs(14 * 24 * 3600);

/// How much has been written.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Extent {
    pub tokens: u64,
    pub complete: bool,
    /// Bytes of text.
    pub text: u64,
    /// Where a writer goes on: the file, and how many of its pieces are done.
    pub resume: (usize, u64),
}

impl Extent {
    pub fn covers(&self, tokens: u64) -> bool {
        self.complete || self.tokens >= tokens
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    files: Vec<DataFile>,
    tokenizer: Tokenizer,
    field: String,
    vocab: u64,
    end_token: Option<u32>,
    folder: PathBuf,
    /// The tokens that the whole run needs; a writer goes no further unless asked.
    goal: u64,
}

impl Recipe {
    pub fn new(
        files: Vec<DataFile>,
        tokenizer: Tokenizer,
        field: &str,
        spec: &ModelSpec,
        goal: u64,
    ) -> Result<Self, Failure> {
        let (vocab, end_token) = (spec.vocab as u64, spec.end_tokens.first().map(|it| *it as u32));
        let mut identity = format!("{VERSION} {field:?} {vocab} {end_token:?}");
        for DataFile { path, .. } in &files {
            let it = path.metadata().map_err(|error| unreadable(path, error))?;
            // Unlike the time of modification, the time of change cannot be set back.
            identity += &format!("{path:?} {} {} {}", it.len(), it.ctime(), it.ctime_nsec());
        }
        if let Tokenizer::File(path) = &tokenizer {
            identity += &text::read(path, TOKENIZER_BYTES)?;
        }
        let root = cache_dir().join("tokens");
        let folder = root.join(format!("{:032x}", xxh3_128(identity.as_bytes())));
        if !folder.exists() {
            evict_unused(&root);
        }
        Ok(Self { files, tokenizer, field: field.into(), vocab, end_token, folder, goal })
    }

    pub fn token_file(&self) -> TokenFile {
        let width = match self.tokenizer {
            Tokenizer::Bytes => 1,
            _ if self.vocab <= 1 << 16 => 2,
            _ => 4,
        };
        let path = self.folder.join("tokens");
        TokenFile { path, dtype: Dtype::unsigned(width), header: 0, tokens: u64::MAX }
    }

    fn extent(&self) -> Extent {
        let stated = fs::read(self.folder.join("extent.json")).unwrap_or_default();
        let extent: Extent = serde_json::from_slice(&stated).unwrap_or_default();
        let file = self.token_file();
        let stored = file.path.metadata().map_or(0, |it| it.len()) / file.dtype.width as u64;
        if stored >= extent.tokens { extent } else { Extent::default() }
    }

    /// The caller holds the lock. Up to `urgent` tokens someone waits, so every core is used.
    fn write(&self, urgent: u64) -> Result<(), Failure> {
        let mut extent = self.extent();
        let goal = self.goal.max(urgent);
        if extent.covers(goal) {
            return Ok(());
        }
        let codec = Codec::load(&self.tokenizer, self.vocab)?;
        let separator = match self.end_token.filter(|token| codec.knows(*token)) {
            Some(token) => token,
            None => codec.tokens("\n")?.pop().unwrap_or(0),
        };
        let cores = thread::available_parallelism().map_or(1, usize::from).min(16);
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let (first_file, done) = extent.resume;
        for (index, file) in self.files.iter().enumerate().skip(first_file) {
            let mut pieces = Pieces::open(file, &self.field, &codec)?;
            let mut count = 0;
            while let Some(piece) = pieces.read()? {
                count += 1;
                if index == first_file && count <= done {
                    continue;
                }
                batch_bytes += piece.len();
                batch.push(piece);
                let threads = if extent.tokens < urgent { cores } else { cores.div_ceil(4) };
                if batch_bytes >= threads * BATCH_BYTES_PER_THREAD {
                    extent.resume = (index, count);
                    self.append(&batch, &codec, separator, threads, &mut extent)?;
                    (batch, batch_bytes) = (Vec::new(), 0);
                    if extent.covers(goal) {
                        return Ok(());
                    }
                }
            }
        }
        extent.complete = true;
        self.append(&batch, &codec, separator, cores, &mut extent)
    }

    fn append(
        &self,
        batch: &[Piece],
        codec: &Codec,
        separator: u32,
        threads: usize,
        extent: &mut Extent,
    ) -> Result<(), Failure> {
        let TokenFile { path, dtype: Dtype { width, .. }, .. } = self.token_file();
        let encode = |pieces: &[Piece]| {
            let mut bytes = Vec::new();
            for piece in pieces {
                piece.encode(codec, self.vocab, separator, width, &mut bytes)?;
            }
            Ok(bytes)
        };
        let shares: Result<Vec<Vec<u8>>, Failure> = thread::scope(|scope| {
            let shares = batch.chunks(batch.len().div_ceil(threads).max(1));
            let workers: Vec<_> = shares.map(|share| scope.spawn(move || encode(share))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap_or_else(crashed)).collect()
        });
        let bytes = shares?.concat();
        let offset = extent.tokens * width as u64;
        extent.tokens += (bytes.len() / width) as u64;
        extent.text += batch.iter().map(|piece| piece.len() as u64).sum::<u64>();
        let store = || {
            open_for_writing(&path)?.write_all_at(&bytes, offset)?;
            let draft = self.folder.join("extent.draft");
            fs::write(&draft, serde_json::to_vec(extent)?)?;
            fs::rename(draft, self.folder.join("extent.json"))
        };
        store().map_err(|error| cache_failure(&self.folder, error))
    }
}

pub struct Cache {
    recipe: Recipe,
    writer: Option<JoinHandle<Result<(), Failure>>>,
    /// Its shared lock keeps the folder from being evicted.
    _in_use: File,
}

impl Cache {
    pub fn open(recipe: Recipe) -> Result<Self, Failure> {
        let claim = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&recipe.folder)?;
            let in_use = open_for_writing(&recipe.folder.join("in-use"))?;
            in_use.lock_shared()?;
            in_use.set_modified(SystemTime::now()).and(Ok(in_use))
        };
        let in_use = claim().map_err(|error| cache_failure(&recipe.folder, error))?;
        Ok(Self { recipe, writer: None, _in_use: in_use })
    }

    /// Returns once there are that many tokens or the text has ended, and leaves a writer going.
    pub fn wait_for(&mut self, tokens: u64, on_event: Option<&OnEvent>) -> Result<Extent, Failure> {
        let mut reported = 0;
        loop {
            let ended = self.writer.take_if(|writer| writer.is_finished());
            let outcome = ended.map_or(Ok(()), |writer| writer.join().unwrap_or_else(crashed));
            let extent = self.recipe.extent();
            if !extent.covers(tokens) {
                outcome?;
            }
            if self.writer.is_none() && !extent.covers(tokens.max(self.recipe.goal)) {
                self.start_writer(tokens)?;
            }
            if extent.covers(tokens) {
                return Ok(extent);
            }
            if let Some(on_event) = on_event.filter(|_| extent.text > reported) {
                reported = extent.text;
                on_event(Event::Progress(Progress {
                    label: "tokenising".into(),
                    done: reported,
                    total: None,
                }));
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Does nothing if another writer is at work.
    fn start_writer(&mut self, tokens: u64) -> Result<(), Failure> {
        let recipe = &self.recipe;
        let failure = |error| cache_failure(&recipe.folder, error);
        let lock = open_for_writing(&recipe.folder.join("writer")).map_err(failure)?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => return Ok(()),
            locked => locked.map_err(|error| failure(error.into()))?,
        }
        let recipe = recipe.clone();
        let write = move || {
            let _held = lock;
            recipe.write(tokens)
        };
        self.writer =
            Some(thread::Builder::new().name("tokenise".into()).spawn(write).map_err(failure)?);
        Ok(())
    }
}

/// The readers of other formats may panic on a damaged file.
fn crashed<T>(_: Box<dyn std::any::Any + Send>) -> Result<T, Failure> {
    Err(Failure::usage("data.path: a file is damaged, or the tokenizer is; write them again"))
}

fn open_for_writing(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// Best effort: what cannot be removed only takes room.
fn evict_unused(root: &Path) {
    for entry in root.read_dir().into_iter().flatten().flatten() {
        let Ok(in_use) = File::open(entry.path().join("in-use")) else { continue };
        let idle = in_use.metadata().and_then(|it| it.modified()).map(|time| time.elapsed());
        if matches!(idle, Ok(Ok(idle)) if idle > UNUSED_LIFETIME) && in_use.try_lock().is_ok() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

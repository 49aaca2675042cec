//! The corpus's text in a form that can be read from any offset.
//!
//! Uncompressed UTF-8 text is read in place. The text of any other file is copied to the cache,
//! which is a hundred times quicker than tokenising it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::files::{DataFile, Kind};
use super::read::{self, Stream};
use super::summary::Records;
use super::threads::{cores, in_threads};
use crate::engine::data::OnEvent;
use crate::error::Failure;
use crate::protocol::{Event, Progress};

/// The byte that follows each record in a copy. It never occurs in UTF-8.
pub const RECORD_END: u8 = 0xff;

#[derive(Debug, Serialize, Deserialize)]
pub struct Unpacked {
    pub entry: Entry,
    /// The text of each file of the corpus, in order.
    pub texts: Vec<FileText>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FileText {
    /// Where the text starts in the file itself; `None` if it has been copied.
    in_place: Option<u64>,
    pub bytes: u64,
    pub records: Records,
}

impl Unpacked {
    /// Unpacks the files unless they are cached. Waits if another run is unpacking the same files.
    pub fn new(files: &[DataFile], field: &str, on_event: &OnEvent) -> Result<Self, Failure> {
        let entry = Entry::new(files, &format!("text of {field:?}"))?;
        let _claim = entry.claim()?;
        let lock = entry.open("writer").and_then(|lock| lock.lock().and(Ok(lock)));
        let _lock = lock.map_err(|error| entry.failure(error))?;
        let mut unpacked = Self { texts: entry.state().unwrap_or_default(), entry };
        if !unpacked.is_whole(files) {
            unpacked.texts = unpacked.write(files, field, on_event).inspect_err(|_| {
                // The disk may be full, and part of a copy is of no use.
                (0..files.len()).for_each(|index| drop(fs::remove_file(unpacked.copy(index))));
            })?;
            let entry = &unpacked.entry;
            entry.set_state(&unpacked.texts).map_err(|error| entry.failure(error))?;
        }
        Ok(unpacked)
    }

    /// The path and the offset at which the text of the `index`th file starts.
    pub fn locate(&self, index: usize, files: &[DataFile]) -> (PathBuf, u64) {
        match self.texts[index].in_place {
            Some(start) => (files[index].path.clone(), start),
            None => (self.copy(index), 0),
        }
    }

    fn copy(&self, index: usize) -> PathBuf {
        self.entry.path(&format!("text-{index}"))
    }

    fn is_whole(&self, files: &[DataFile]) -> bool {
        let is_stored = |(index, text): (usize, &FileText)| {
            text.in_place.is_some()
                || self.copy(index).metadata().is_ok_and(|it| it.len() == text.bytes)
        };
        self.texts.len() == files.len() && self.texts.iter().enumerate().all(is_stored)
    }

    /// Unpacks the files in parallel, with one worker on each core.
    fn write(
        &self,
        files: &[DataFile],
        field: &str,
        on_event: &OnEvent,
    ) -> Result<Vec<FileText>, Failure> {
        let (next, shared) = (AtomicUsize::new(0), Shared::default());
        let work = |_alive| {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let indices =
                indices.take_while(|it| *it < files.len() && !shared.failed.load(Relaxed));
            let write = |index: usize| {
                let text = self.write_file(index, &files[index], field, &shared);
                shared.failed.fetch_or(text.is_err(), Relaxed);
                Ok((index, text?))
            };
            indices.map(write).collect::<Result<Vec<_>, Failure>>()
        };
        let total = Some(files.iter().map(|file| file.bytes).sum());
        let (alive, ended) = bounded::<()>(0);
        let report = || {
            while ended.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                let (label, done) = ("reading the corpus".into(), shared.bytes_read.load(Relaxed));
                on_event(Event::Progress(Progress { label, done, total }));
            }
        };
        let texts = thread::scope(|scope| {
            scope.spawn(report);
            in_threads(std::iter::repeat_n(alive, cores()), work)
        });
        Ok(BTreeMap::from_iter(texts?.concat()).into_values().collect())
    }

    fn write_file(
        &self,
        index: usize,
        file: &DataFile,
        field: &str,
        shared: &Shared,
    ) -> Result<FileText, Failure> {
        let mut text = FileText::default();
        if file.kind() == Kind::Text
            && let Some(start) = Stream::open(&file.path)?.plain_start
        {
            shared.bytes_read.fetch_add(file.bytes, Relaxed);
            return Ok(FileText { in_place: Some(start), bytes: file.bytes - start, ..text });
        }
        let failure = |error| self.entry.failure(error);
        let mut copy =
            BufWriter::with_capacity(1 << 20, File::create(self.copy(index)).map_err(failure)?);
        let (mut reader, mut reported) = (read::open(file, field)?, 0);
        while let Some(passage) = reader.read()?.filter(|_| !shared.failed.load(Relaxed)) {
            let mut bytes = passage.text.into_bytes();
            if passage.ends_record {
                text.records.count(!bytes.is_empty());
                bytes.extend((!bytes.is_empty()).then_some(RECORD_END));
            }
            copy.write_all(&bytes).map_err(failure)?;
            let mebibytes = text.bytes >> 20;
            text.bytes += bytes.len() as u64;
            if text.bytes >> 20 > mebibytes {
                let position = reader.position().max(reported);
                shared.bytes_read.fetch_add(position - reported, Relaxed);
                reported = position;
            }
        }
        shared.bytes_read.fetch_add(file.bytes.saturating_sub(reported), Relaxed);
        copy.flush().map_err(failure).and(Ok(text))
    }
}

#[derive(Default)]
struct Shared {
    bytes_read: AtomicU64,
    /// Tells the other threads to stop.
    failed: AtomicBool,
}

//! A snapshot or a recording, opened for the screen or for a comparison.

use std::path::Path;
use std::thread;

use super::FILE_NAME;
use super::replay::Replay;
use crate::export::{bad_file, parse_snapshot, read_within_limit, schema_of};
use crate::failure::Failure;
use crate::profile::Snapshot;
use crate::session::feed::{Feed, Origin, Request, Update};

pub enum Stored {
    Snapshot(Box<Snapshot>),
    Recording(Box<Replay>),
}

impl Stored {
    /// Goes by the content, not the name. A run's folder stands for its recording.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.into() };
        Self::parse(read_within_limit(&path)?).map_err(|problem| bad_file(&path, &problem))
    }

    pub(super) fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        if schema_of(&bytes).is_some_and(|schema| schema.starts_with("dstop.recording/")) {
            Ok(Self::Recording(Replay::new(bytes)?.into()))
        } else {
            Ok(Self::Snapshot(parse_snapshot(&bytes)?.into()))
        }
    }

    pub fn last_snapshot(self) -> Snapshot {
        match self {
            Self::Snapshot(snapshot) => *snapshot,
            Self::Recording(mut replay) => replay.snapshot(usize::MAX),
        }
    }

    /// Opens on the last frame, and serves it until the feed is dropped.
    pub fn into_feed(mut self) -> Feed {
        let origin = match self {
            Self::Snapshot(_) => Origin::Snapshot,
            Self::Recording(_) => Origin::Recording,
        };
        let (outbox, updates) = crossbeam_channel::unbounded();
        let (requests, inbox) = crossbeam_channel::unbounded();
        self.show(usize::MAX).into_iter().for_each(|update| _ = outbox.send(update));
        thread::spawn(move || {
            for first in &inbox {
                // A key held down asks for frames faster than they can be drawn.
                let mut sought = None;
                for request in std::iter::once(first).chain(inbox.try_iter()) {
                    match request {
                        Request::Seek(frame) => sought = Some(frame),
                        Request::Command { ticket, .. } | Request::Trace { ticket, .. } => {
                            let outcome = Err(Failure::run("this is a file, not a live run"));
                            _ = outbox.send(Update::Reply { ticket, outcome });
                        }
                    }
                }
                let updates = sought.into_iter().flat_map(|frame| self.show(frame));
                updates.for_each(|update| _ = outbox.send(update));
            }
        });
        Feed { origin, updates, requests }
    }

    fn show(&mut self, frame: usize) -> Vec<Update> {
        match self {
            Self::Snapshot(snapshot) => vec![Update::Snapshot(snapshot.clone())],
            Self::Recording(replay) => {
                let frames = replay.frames();
                let position = Update::Position { frame: frame.min(frames - 1), frames };
                vec![position, Update::Snapshot(replay.snapshot(frame).into())]
            }
        }
    }
}

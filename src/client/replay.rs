//! Turns a snapshot or a recording into a feed for the screen.

use std::thread;

use super::feed::{Feed, Origin, Update};
use crate::error::Failure;
use crate::profile::Snapshot;
use crate::protocol::ClientRequest;
use crate::store::Stored;

impl Stored {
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
                        ClientRequest::Seek(frame) => sought = Some(frame),
                        ClientRequest::Command { ticket, .. }
                        | ClientRequest::Trace { ticket, .. } => {
                            let outcome = Err(Failure::run("this is a file, not a live run"));
                            _ = outbox.send(Update::Reply { ticket, outcome });
                        }
                        _ => {}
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
            Self::Snapshot(snapshot) => vec![Update::Snapshot(Snapshot::clone(snapshot).into())],
            Self::Recording(replay) => {
                let frames = replay.frames();
                let position = Update::Position { frame: frame.min(frames - 1), frames };
                vec![position, Update::Snapshot(replay.snapshot(frame).into())]
            }
        }
    }
}

//! Digests snapshots on their way to the screen, and frees those that it has done with. For a large
//! model, either takes longer than a whole frame.

use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, bounded};

use super::digest::Digest;
use crate::client::feed::Update;

pub type Digested = Update<Arc<Digest>>;

#[derive(Default)]
pub struct Intake {
    newest: Arc<Digest>,
    /// Older digests, held until the screen drops them so that this thread frees them.
    older: Vec<Arc<Digest>>,
}

impl Intake {
    /// Starts digesting on a thread, which ends with the feed or with the screen.
    pub fn start(updates: Receiver<Update>) -> Receiver<Digested> {
        let (sender, digested) = bounded(1);
        let mut intake = Self::default();
        thread::spawn(move || {
            updates.iter().all(|update| sender.send(intake.take(update)).is_ok())
        });
        digested
    }

    pub fn take(&mut self, update: Update) -> Digested {
        match update {
            Update::Snapshot(snapshot) => {
                self.older.retain(|digest| Arc::strong_count(digest) > 1);
                let digest = Arc::new(self.newest.next(snapshot));
                self.older.push(std::mem::replace(&mut self.newest, digest.clone()));
                Update::Snapshot(digest)
            }
            Update::Position { frame, frames } => Update::Position { frame, frames },
            Update::Reply { ticket, outcome } => Update::Reply { ticket, outcome },
            Update::Closed => Update::Closed,
        }
    }
}

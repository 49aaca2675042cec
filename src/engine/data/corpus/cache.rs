//! Tokenised text in the user's cache. It only ever grows, so it can be read while it is written.
//!
//! Any process (supervisor or rank) that needs missing tokens takes the lock and writes them, while
//! the others wait. So a writer that dies is replaced, and the process that needs the faulty text
//! hits the same error itself.

use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::recipe::{Extent, Recipe};
use super::threads::crashed;
use crate::engine::data::OnEvent;
use crate::error::Failure;
use crate::protocol::{Event, Progress};

pub struct Cache {
    recipe: Arc<Recipe>,
    writer: Option<JoinHandle<Result<(), Failure>>>,
    _claims: Vec<File>,
}

impl Cache {
    pub fn open(recipe: Arc<Recipe>) -> Result<Self, Failure> {
        let claims = recipe.entries().map(|entry| entry.claim()).collect::<Result<_, _>>()?;
        Ok(Self { recipe, writer: None, _claims: claims })
    }

    /// Waits until `tokens` tokens exist or the text ends. The writer goes on in the background.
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
            if let Some(on_event) = on_event.filter(|_| extent.input > reported) {
                reported = extent.input;
                let label = "tokenising".into();
                on_event(Event::Progress(Progress { label, done: reported, total: None }));
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Calls `then` in the background when this process's writer ends, if it has one.
    pub fn after_writing(mut self, then: impl FnOnce(Extent) + Send + 'static) {
        if let Some(writer) = self.writer.take() {
            thread::spawn(move || {
                // The error can be dropped: the rank that needs the faulty text will hit it again.
                let _ = writer.join();
                let cache = self;
                then(cache.recipe.extent());
            });
        }
    }

    /// Starts a writer thread, unless another writer holds the lock.
    fn start_writer(&mut self, tokens: u64) -> Result<(), Failure> {
        let entry = &self.recipe.entry;
        let failure = |error| entry.failure(error);
        let lock = entry.open("writer").map_err(failure)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked.map_err(|error| failure(error.into()))?,
        }
        let recipe = self.recipe.clone();
        let write = move || {
            let _held = lock;
            recipe.write(tokens)
        };
        self.writer =
            Some(thread::Builder::new().name("tokenise".into()).spawn(write).map_err(failure)?);
        Ok(())
    }
}

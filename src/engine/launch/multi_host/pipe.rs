//! A one-way stream of messages through c10d's store, which is the only listener a job has.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::ffi::c10d::Store;
use crate::transport::wire::{self, MESSAGE_LIMIT};

/// The most bytes under one key, since the store refuses values above 8 MiB.
const CHUNK: usize = 1 << 20;
/// How many chunks may lie unread, so that a reader that stops does not fill the store.
const WINDOW: u64 = 32;

/// One end of a stream. Chunks are stored under numbered keys, which the reader deletes.
pub struct Pipe {
    key: String,
    next: u64,
    /// The writer's unsent bytes, or the reader's incomplete line.
    bytes: Vec<u8>,
}

impl Pipe {
    pub fn new(token: &str, direction: &str) -> Self {
        Self { key: format!("dstop/relay/{token}/{direction}"), next: 0, bytes: Vec::new() }
    }

    pub fn push(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(wire::write(&mut self.bytes, message)?)
    }

    pub fn has_room(&self) -> bool {
        self.bytes.len() < CHUNK
    }

    /// Sends as much as the window allows.
    pub fn flush(&mut self, store: &Store) -> Result<()> {
        while !self.bytes.is_empty() && self.was_read(store, WINDOW)? {
            let length = self.bytes.len().min(CHUNK);
            store.set(&self.key(self.next), &self.bytes[..length])?;
            self.bytes.drain(..length);
            self.next += 1;
        }
        Ok(())
    }

    /// Whether the reader has taken everything.
    pub fn is_drained(&self, store: &Store) -> Result<bool> {
        Ok(self.bytes.is_empty() && self.was_read(store, 1)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self, store: &Store) -> Result<Vec<T>> {
        let mut messages = Vec::new();
        for _ in 0..WINDOW {
            let Some(chunk) = store.get(&self.key(self.next))? else { break };
            store.delete(&self.key(self.next))?;
            self.next += 1;
            for part in chunk.split_inclusive(|byte| *byte == b'\n') {
                self.bytes.extend_from_slice(part);
                // The limit is a rank's message limit, plus a few bytes for the relay's wrapper.
                ensure!(self.bytes.len() < MESSAGE_LIMIT + 64, "a message is over the limit");
                if part.ends_with(b"\n") {
                    messages.push(serde_json::from_slice(&std::mem::take(&mut self.bytes))?);
                }
            }
        }
        Ok(messages)
    }

    fn was_read(&self, store: &Store, chunks_ago: u64) -> Result<bool> {
        let Some(number) = self.next.checked_sub(chunks_ago) else { return Ok(true) };
        Ok(store.get(&self.key(number))?.is_none())
    }

    fn key(&self, number: u64) -> String {
        format!("{}/{number}", self.key)
    }
}

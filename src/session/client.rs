//! A connection to a live run's supervisor.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::registry::Registry;
use super::wire::{self, ANSWER_LIMIT, Ask, Opening, Reader, Summary, Tell};
use crate::failure::Failure;
use crate::profile::{HookRow, Snapshot};
use crate::protocol::{Outcome, VERSION};

/// A supervisor answers at once unless it has been suspended.
const SUMMARY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    name: String,
    pub(super) stream: UnixStream,
}

impl Client {
    pub fn connect(name: &str) -> Result<Self, Failure> {
        let client = Self { name: name.into(), stream: Registry::open()?.connect(name)? };
        wire::write(&client.stream, &Opening::Client { version: VERSION })
            .map_err(|error| client.lost(error))?;
        Ok(client)
    }

    pub fn summary(self) -> Result<Summary, Failure> {
        self.stream.set_read_timeout(Some(SUMMARY_TIMEOUT)).map_err(|error| self.lost(error))?;
        self.ask(&Ask::Summary, |tell| if let Tell::Summary(it) = tell { Some(it) } else { None })
    }

    pub fn snapshot(self) -> Result<Arc<Snapshot>, Failure> {
        self.ask(&Ask::Snapshot, |tell| if let Tell::Snapshot(it) = tell { Some(it) } else { None })
    }

    pub fn hooks(self) -> Result<Vec<HookRow>, Failure> {
        self.ask(&Ask::Hooks, |tell| if let Tell::Hooks(it) = tell { Some(it) } else { None })
    }

    /// For a command or a trace; returns once every rank has answered.
    pub fn request(self, ask: &Ask) -> Outcome {
        self.ask(
            ask,
            |tell| if let Tell::Reply { outcome, .. } = tell { Some(outcome) } else { None },
        )?
    }

    fn ask<T>(&self, ask: &Ask, answer: impl Fn(Tell) -> Option<T>) -> Result<T, Failure> {
        // If this fails, the supervisor's last line may still say why.
        let _ = wire::write(&self.stream, ask);
        let mut reader = Reader::new(&self.stream, ANSWER_LIMIT);
        loop {
            match reader.read().map_err(|error| self.lost(error))? {
                Some(Tell::Ended(Err(failure))) if !failure.message.is_empty() => {
                    return Err(Failure::run(format!("`{}`: {failure}", self.name)));
                }
                Some(Tell::Ended(_)) | None => {
                    return Err(Failure::run(format!("`{}` ended before it answered", self.name)));
                }
                Some(tell) => {
                    if let Some(answer) = answer(tell) {
                        return Ok(answer);
                    }
                }
            }
        }
    }

    fn lost(&self, error: impl std::fmt::Display) -> Failure {
        Failure::run(format!("lost contact with `{}`: {error}", self.name))
    }
}

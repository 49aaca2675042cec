//! A connection to a live run's supervisor.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::suspension::{self, AnswerStream};
use crate::error::Failure;
use crate::profile::{HookRow, Snapshot};
use crate::protocol::{Outcome, VERSION};
use crate::transport::registry::Registry;
use crate::transport::wire::{self, ANSWER_LIMIT, Ask, Opening, Reader, Summary, Tell};

/// A supervisor answers at once unless it has been suspended.
const SUMMARY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    name: String,
    pub stream: UnixStream,
}

impl Client {
    pub fn connect(name: &str) -> Result<Self, Failure> {
        let client = Self { name: name.into(), stream: Registry::open()?.connect(name)? };
        // Before anything is sent, since the supervisor would obey it whenever it went on.
        if let Some(pid) = suspension::suspended_pid(&client.stream) {
            return Err(suspension::refusal(name, pid));
        }
        wire::write(&client.stream, &Opening::Client { version: VERSION })
            .map_err(|error| client.lost(error))?;
        Ok(client)
    }

    /// The process id of the run's supervisor, if that is stopped.
    pub fn suspended_pid(name: &str) -> Option<u32> {
        suspension::suspended_pid(&Registry::open().ok()?.connect(name).ok()?)
    }

    pub fn summary(self) -> Result<Summary, Failure> {
        self.stream.set_read_timeout(Some(SUMMARY_TIMEOUT)).map_err(|error| self.lost(error))?;
        let summary = |tell| if let Tell::Summary(it) = tell { Some(it) } else { None };
        self.exchange(&Ask::Summary, &self.stream, summary)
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
        let stream =
            AnswerStream::new(&self.name, &self.stream).map_err(|error| self.lost(error))?;
        self.exchange(ask, stream, answer)
    }

    fn exchange<T>(
        &self,
        ask: &Ask,
        stream: impl Read,
        answer: impl Fn(Tell) -> Option<T>,
    ) -> Result<T, Failure> {
        // If this fails, the supervisor's last line may still say why.
        let _ = wire::write(&self.stream, ask);
        let mut reader = Reader::new(stream, ANSWER_LIMIT);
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
        Failure::run(match suspension::suspended_pid(&self.stream) {
            Some(pid) => {
                let refusal = suspension::refusal(&self.name, pid);
                format!("{refusal}; the request may then still take effect")
            }
            None => format!("lost contact with `{}`: {error}", self.name),
        })
    }
}

//! A connection to a live run's supervisor.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::suspension::{self, AnswerStream};
use crate::error::Failure;
use crate::profile::{HookRow, Snapshot};
use crate::protocol::{ClientRequest, Outcome};
use crate::transport::registry::Registry;
use crate::transport::wire::{
    self, ANSWER_LIMIT, CLIENT_VERSION, ClientResponse, Opening, Reader, Summary,
};

/// A supervisor answers at once unless it has been suspended.
const SUMMARY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    name: String,
    pub stream: UnixStream,
}

impl Client {
    pub fn connect(name: &str) -> Result<Self, Failure> {
        let client = Self { name: name.into(), stream: Registry::open()?.connect(name)? };
        // Check before sending, or a suspended supervisor would obey the request once resumed.
        if let Some(pid) = suspension::suspended_pid(&client.stream) {
            return Err(suspension::refusal(name, pid));
        }
        wire::write(&client.stream, &Opening::Client { version: CLIENT_VERSION })
            .map_err(|error| client.lost(error))?;
        Ok(client)
    }

    /// The process id of the run's supervisor, if that is stopped.
    pub fn suspended_pid(name: &str) -> Option<u32> {
        suspension::suspended_pid(&Registry::open().ok()?.connect(name).ok()?)
    }

    pub fn summary(self) -> Result<Summary, Failure> {
        self.stream.set_read_timeout(Some(SUMMARY_TIMEOUT)).map_err(|error| self.lost(error))?;
        self.exchange(&ClientRequest::Summary, &self.stream, ClientResponse::try_as_summary)
    }

    pub fn snapshot(self) -> Result<Arc<Snapshot>, Failure> {
        self.send_and_wait(&ClientRequest::Snapshot, ClientResponse::try_as_snapshot)
    }

    pub fn hooks(self) -> Result<Vec<HookRow>, Failure> {
        self.send_and_wait(&ClientRequest::Hooks, ClientResponse::try_as_hooks)
    }

    /// Sends a command or a trace request, and returns once every rank has answered.
    pub fn request(self, request: &ClientRequest) -> Outcome {
        self.send_and_wait(request, |response| {
            if let ClientResponse::Reply { outcome, .. } = response { Some(outcome) } else { None }
        })?
    }

    fn send_and_wait<T>(
        &self,
        request: &ClientRequest,
        answer: impl Fn(ClientResponse) -> Option<T>,
    ) -> Result<T, Failure> {
        let stream =
            AnswerStream::new(&self.name, &self.stream).map_err(|error| self.lost(error))?;
        self.exchange(request, stream, answer)
    }

    fn exchange<T>(
        &self,
        request: &ClientRequest,
        stream: impl Read,
        answer: impl Fn(ClientResponse) -> Option<T>,
    ) -> Result<T, Failure> {
        // If this fails, the supervisor's last line may still say why.
        let _ = wire::write(&self.stream, request);
        let mut reader = Reader::new(stream, ANSWER_LIMIT);
        loop {
            match reader.read().map_err(|error| self.lost(error))? {
                Some(ClientResponse::Ended(Err(failure))) if !failure.message.is_empty() => {
                    return Err(Failure::run(format!("`{}`: {failure}", self.name)));
                }
                Some(ClientResponse::Ended(_)) | None => {
                    return Err(Failure::run(format!("`{}` ended before it answered", self.name)));
                }
                Some(response) => {
                    if let Some(answer) = answer(response) {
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

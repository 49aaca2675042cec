//! Keeps a client from waiting in silence, above all on a supervisor that has been stopped.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::error::Failure;
use crate::text::say;
use crate::transport::registry::peer_pid;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const NOTE_AFTER: Duration = Duration::from_secs(5);

/// The process at the other end, if it is stopped, as by Ctrl-Z or SIGSTOP.
pub fn suspended_pid(stream: &UnixStream) -> Option<u32> {
    let pid = peer_pid(stream)?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.starts_with('T').then_some(pid)
}

pub fn refusal(name: &str, pid: u32) -> Failure {
    Failure::run(format!(
        "`{name}` cannot answer: its supervisor, process {pid}, is stopped; continue it with `fg` \
         in its terminal, or with `kill -CONT {pid}`"
    ))
}

/// Reads an answer. Prints one notice if that is slow, and gives up if the supervisor is stopped.
pub struct AnswerStream<'a> {
    name: &'a str,
    stream: &'a UnixStream,
    note_at: Option<Instant>,
}

impl<'a> AnswerStream<'a> {
    pub fn new(name: &'a str, stream: &'a UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(LOOK_EVERY))?;
        Ok(Self { name, stream, note_at: Some(Instant::now() + NOTE_AFTER) })
    }
}

impl Read for AnswerStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            if suspended_pid(self.stream).is_some() {
                return Err(ErrorKind::TimedOut.into());
            }
            if self.note_at.take_if(|at| Instant::now() >= *at).is_some() {
                let name = self.name;
                say(&format!("waiting for `{name}`: its ranks answer between steps, once loaded"));
            }
        }
    }
}

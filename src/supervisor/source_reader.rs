//! One thread reads all sources, in rounds. Hundreds of ranks send thousands of heartbeats a second,
//! and waking a thread for each would cost more than handling it.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, recv};

use super::link::{Inbound, PeerId, Reading, SupervisorLink};
use crate::protocol::Event;
use crate::transport::wire::{Reader, WireError};

/// The pause between rounds grows with the sources, so that a small job has none to speak of.
const PAUSE_PER_SOURCE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Events are passed on in bursts, so that the supervisor too wakes once for many.
const BURST: usize = 64;

/// A socket whose reads can be kept from waiting, while writes on another thread still wait.
pub struct Socket(pub Arc<UnixStream>, pub RecvFlags);

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.0, buffer, self.1)?.0)
    }
}

struct Source {
    peer: PeerId,
    rank: u32,
    stream: Arc<UnixStream>,
    reader: Reader<Socket>,
    complained: bool,
    _reading: Reading,
}

#[derive(Clone)]
pub struct SourceReader {
    sources: Sender<Source>,
    wake: Arc<UnixStream>,
}

impl SourceReader {
    pub fn start(link: SupervisorLink) -> io::Result<Self> {
        let ((sources, joining), (wake, woken)) = (unbounded(), UnixStream::pair()?);
        thread::spawn(move || read_rounds(&joining, &woken, &link));
        Ok(Self { sources, wake: wake.into() })
    }

    /// Takes over a connection whose hello has been read.
    pub fn add(&self, peer: PeerId, rank: u32, mut reader: Reader<Socket>, _reading: Reading) {
        reader.stream_mut().1 = RecvFlags::DONTWAIT;
        let stream = reader.stream_mut().0.clone();
        _ = self.sources.send(Source { peer, rank, stream, reader, complained: false, _reading });
        _ = (&*self.wake).write_all(&[0]);
    }
}

fn read_rounds(joining: &Receiver<Source>, mut woken: &UnixStream, link: &SupervisorLink) {
    let (mut sources, mut burst) = (Vec::<Source>::new(), Vec::new());
    loop {
        let streams = [woken].into_iter().chain(sources.iter().map(|source| &*source.stream));
        let mut waits: Vec<_> = streams.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        // A signal may cut the wait short, which only makes this round an empty one.
        _ = poll(&mut waits, None);
        let ready: Vec<_> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        if ready[0] && woken.read(&mut [0; 256]).is_ok_and(|length| length == 0) {
            return;
        }
        // A new source counts as ready, since more than its hello may have been read already.
        sources.extend(joining.try_iter());
        let (mut ready, mut in_mid_line) = (ready.into_iter().skip(1), false);
        sources.retain_mut(|source| {
            let outcome =
                if ready.next().unwrap_or(true) { source.read(&mut burst) } else { Some(false) };
            in_mid_line |= outcome == Some(true);
            burst.extend(outcome.is_none().then_some(Inbound::Gone { peer: source.peer }));
            if burst.len() >= BURST || outcome.is_none() {
                burst.drain(..).for_each(|message| _ = link.send(message));
            }
            outcome.is_some()
        });
        burst.drain(..).for_each(|message| _ = link.send(message));
        if !in_mid_line {
            thread::sleep(LONGEST_PAUSE.min(PAUSE_PER_SOURCE * sources.len() as u32));
        }
    }
}

impl Source {
    /// Reads one buffer's lines. Returns whether the rest of a line is due, or `None` at the end.
    fn read(&mut self, burst: &mut Vec<Inbound>) -> Option<bool> {
        loop {
            match self.reader.read() {
                Ok(event) => burst.push(Inbound::FromSource { peer: self.peer, event: event? }),
                Err(WireError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                    return Some(true);
                }
                Err(WireError::Malformed(_)) if self.complained => {}
                Err(error) => {
                    self.complained = true;
                    let event = Event::Log(format!("from rank {}, {error}", self.rank));
                    burst.push(Inbound::Event { rank: None, event });
                    matches!(error, WireError::Malformed(_)).then_some(())?;
                }
            }
            if !self.reader.buffered().contains(&b'\n') {
                return Some(!self.reader.buffered().is_empty());
            }
        }
    }
}

//! One thread reads all sources, in rounds. Hundreds of ranks send thousands of heartbeats a second,
//! and waking a thread for each would cost more than handling it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::link::{Inbound, PeerId, Reading, SupervisorLink};
use super::report_parser;
use crate::protocol::Event;
use crate::transport::wire::{BUFFER_BYTES, Decoder, Reader, WireError};

/// The pause between rounds grows with the sources, so that a small job has none to speak of.
const PAUSE_PER_SOURCE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Events are passed on in bursts, so that the supervisor too wakes once for many. A burst
/// fits in its inbox.
const BURST: usize = 120;

struct Source {
    peer: PeerId,
    rank: u32,
    stream: Arc<UnixStream>,
    decoder: Decoder,
    complained: bool,
    _reading: Reading,
}

#[derive(Clone)]
pub struct SourceReader {
    /// Each new source, with the bytes that were read together with its hello.
    sources: Sender<(Source, Vec<u8>)>,
    wake: Arc<UnixStream>,
}

impl SourceReader {
    pub fn start(link: SupervisorLink) -> io::Result<Self> {
        let ((sources, joining), (wake, woken)) = (unbounded(), UnixStream::pair()?);
        thread::spawn(move || read_rounds(&joining, &woken, &link));
        Ok(Self { sources, wake: wake.into() })
    }

    /// Takes over a connection whose hello has been read.
    pub fn add(
        &self,
        peer: PeerId,
        rank: u32,
        stream: Arc<UnixStream>,
        reader: Reader<impl Read>,
        _reading: Reading,
    ) {
        let (decoder, bytes) = (reader.decoder, reader.stream.buffer().into());
        let source = Source { peer, rank, stream, decoder, complained: false, _reading };
        _ = self.sources.send((source, bytes));
        _ = (&*self.wake).write_all(&[0]);
    }
}

fn read_rounds(
    joining: &Receiver<(Source, Vec<u8>)>,
    mut woken: &UnixStream,
    link: &SupervisorLink,
) {
    // All sources share one buffer, which therefore stays in the processor's cache.
    let (mut sources, mut burst, mut buffer) =
        (Vec::<Source>::new(), Vec::new(), [0; BUFFER_BYTES]);
    let pass_on = |burst: &mut Vec<_>| burst.drain(..).for_each(|message| _ = link.send(message));
    loop {
        let streams = [woken].into_iter().chain(sources.iter().map(|source| &*source.stream));
        let mut waits: Vec<_> = streams.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        // A signal may cut the wait short, which only makes this round an empty one.
        _ = poll(&mut waits, None);
        let ready: Vec<_> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        if ready[0] && woken.read(&mut buffer).is_ok_and(|length| length == 0) {
            return;
        }
        let (mut ready, mut is_more_due) = (ready.into_iter().skip(1), false);
        sources.retain_mut(|source| {
            let is_ready = ready.next() == Some(true);
            let outcome = if is_ready { source.read(&mut buffer, &mut burst) } else { Some(false) };
            is_more_due |= outcome == Some(true);
            burst.extend(outcome.is_none().then_some(Inbound::Gone { peer: source.peer }));
            if burst.len() >= BURST || outcome.is_none() {
                pass_on(&mut burst);
            }
            outcome.is_some()
        });
        for (mut source, bytes) in joining.try_iter() {
            // One buffer holds less than the longest line, so this cannot end the source.
            source.decode(&bytes, &mut burst);
            sources.push(source);
            pass_on(&mut burst);
        }
        pass_on(&mut burst);
        if !is_more_due {
            thread::sleep(LONGEST_PAUSE.min(PAUSE_PER_SOURCE * sources.len() as u32));
        }
    }
}

impl Source {
    /// Reads one buffer's lines. Returns whether more bytes are due, or `None` at the end.
    fn read(&mut self, buffer: &mut [u8], burst: &mut Vec<Inbound>) -> Option<bool> {
        // Only this read must not wait: another thread's writes to the same socket still do.
        let length = match recv(&self.stream, &mut *buffer, RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return None,
            Ok((length, _)) => length,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(error) => {
                return self.complain(&WireError::Io(error.into()), burst).map(|()| false);
            }
        };
        self.decode(&buffer[..length], burst)?;
        Some(self.decoder.is_in_mid_line() || length == buffer.len())
    }

    fn decode(&mut self, mut bytes: &[u8], burst: &mut Vec<Inbound>) -> Option<()> {
        let mut after_heartbeat = false;
        while !bytes.is_empty() {
            match self.decoder.next(&mut bytes, report_parser::parse) {
                Ok(None) => {}
                Ok(Some(event)) => {
                    // A heartbeat replaces the one before it, so only the last of a series is sent.
                    let is_heartbeat = matches!(event, Event::Activity(_));
                    if std::mem::replace(&mut after_heartbeat, is_heartbeat) && is_heartbeat {
                        burst.pop();
                    }
                    burst.push(Inbound::FromSource { peer: self.peer, event });
                }
                Err(WireError::Malformed(_)) if self.complained => {}
                Err(error) => {
                    after_heartbeat = false;
                    self.complain(&error, burst)?;
                }
            }
        }
        Some(())
    }

    /// Logs an error. Returns `None` unless the next line can still be read.
    fn complain(&mut self, error: &WireError, burst: &mut Vec<Inbound>) -> Option<()> {
        self.complained = true;
        let event = Event::Log(format!("from rank {}, {error}", self.rank));
        burst.push(Inbound::Event { rank: None, event });
        matches!(error, WireError::Malformed(_)).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Activity;
    use crate::transport::wire::{self, MESSAGE_LIMIT};

    #[test]
    fn only_the_last_of_a_series_of_heartbeats_is_passed_on() {
        let beat = |step| Event::Activity(Activity { step, ..Activity::default() });
        let (near, far) = UnixStream::pair().unwrap();
        for event in [Event::Tick, beat(1), beat(2), Event::Done, beat(3)] {
            wire::write(&far, &event).unwrap();
        }
        drop(far);
        let (sender, inbox) = unbounded();
        let (link, stream) = (SupervisorLink::new(sender), Arc::new(near));
        // Reading the first line takes the others into the buffer, as reading a hello may.
        let mut reader = Reader::new(&*stream, MESSAGE_LIMIT);
        assert_eq!(reader.read().unwrap(), Some(Event::Tick));
        let sources = SourceReader::start(link.clone()).unwrap();
        sources.add(PeerId::next(), 0, stream.clone(), reader, link.reading());
        let events = inbox.iter().map_while(|message| match message {
            Inbound::FromSource { event, .. } => Some(event),
            _ => None,
        });
        assert_eq!(events.collect::<Vec<_>>(), [beat(2), Event::Done, beat(3)]);
    }
}

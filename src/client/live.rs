//! Turns a supervisor's socket into a feed for the screen.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, after, bounded, never, select, unbounded};

use super::feed::{Feed, Origin, Request, Update};
use crate::error::RunResult;
use crate::export::plain;
use crate::protocol::TRACE_STEPS;
use crate::transport::wire::{self, ANSWER_LIMIT, ClientRequest, ClientResponse, Reader};

const SHORTEST_PAUSE: Duration = Duration::from_millis(333);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// The interval of pulses, which keep the header moving during a long pause between snapshots.
const PULSE_EVERY: Duration = Duration::from_secs(1);

/// What is known of a run after its screen has closed.
pub struct Watch {
    /// Receives the run's result, or `None` if the supervisor ended without giving one.
    pub ended: Receiver<Option<RunResult>>,
    pub outgoing: Sender<ClientRequest>,
    words: Arc<Mutex<ClosingWords>>,
    stream: Arc<UnixStream>,
}

/// What to print after the screen closes, taken from the last snapshot.
#[derive(Clone, Default)]
pub struct ClosingWords {
    pub name: String,
    /// The line to print if the run ends well.
    pub line: String,
    pub checkpoint_folders: Vec<PathBuf>,
}

impl Watch {
    pub fn closing_words(&self) -> ClosingWords {
        self.words.lock().map(|words| words.clone()).unwrap_or_default()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }
}

pub fn open(stream: UnixStream) -> (Feed, Watch) {
    let stream = Arc::new(stream);
    // The channel is bounded, so that requests for snapshots stop when the screen stops reading.
    let (update_sender, updates) = bounded(2);
    let (requests, request_queue) = unbounded();
    let (outgoing, ask_queue) = unbounded();
    let (pauses, pause_queue) = unbounded();
    let (end, ended) = bounded(1);
    let words = Arc::<Mutex<_>>::default();
    let watch = Watch { ended, outgoing, words: words.clone(), stream: stream.clone() };

    let writer = stream.clone();
    thread::spawn(move || send_asks(&writer, request_queue, &ask_queue, &pause_queue));
    thread::spawn(move || {
        let mut reader = Reader::new(&*stream, ANSWER_LIMIT);
        let ending = loop {
            match reader.read() {
                Ok(Some(ClientResponse::Snapshot(snapshot))) => {
                    if let Ok(mut words) = words.lock() {
                        *words = ClosingWords {
                            name: snapshot.run.name.clone().unwrap_or_default(),
                            line: plain::closing_line(&snapshot),
                            checkpoint_folders: plain::checkpoint_folders(&snapshot),
                        };
                    }
                    let update = Update::Snapshot(Box::new(Arc::unwrap_or_clone(snapshot)));
                    if update_sender.send(update).is_ok() {
                        let _ = pauses.send(pause_after(reader.last_size()));
                    }
                }
                Ok(Some(ClientResponse::Pulse(pulse))) => {
                    _ = update_sender.send(Update::Pulse(pulse))
                }
                Ok(Some(ClientResponse::Reply { ticket, outcome })) => {
                    let _ = update_sender.send(Update::Reply { ticket, outcome });
                }
                Ok(Some(ClientResponse::Ended(ending))) => break Some(ending),
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => break None,
            }
        };
        let _ = end.send(ending);
        let _ = update_sender.send(Update::Closed);
    });
    (Feed { origin: Origin::Live, updates, requests }, watch)
}

/// The pause that allows three snapshots, but only a megabyte (about 1% of a core), a second.
fn pause_after(bytes: usize) -> Duration {
    Duration::from_micros(bytes as u64).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

fn send_asks(
    stream: &UnixStream,
    mut requests: Receiver<Request>,
    outgoing: &Receiver<ClientRequest>,
    pauses: &Receiver<Duration>,
) {
    let (mut next_watch, mut next_pulse) = (after(Duration::ZERO), never());
    loop {
        let request = select! {
            recv(next_watch) -> _ => {
                next_pulse = never();
                ClientRequest::Watch
            }
            recv(next_pulse) -> _ => {
                next_pulse = after(PULSE_EVERY);
                ClientRequest::Pulse
            }
            recv(pauses) -> pause => {
                let Ok(pause) = pause else { return };
                (next_watch, next_pulse) = (after(pause), after(PULSE_EVERY));
                continue;
            }
            recv(outgoing) -> request => match request {
                Ok(request) => request,
                Err(_) => return,
            },
            recv(requests) -> request => match request {
                Ok(Request::Command { ticket, command }) => ClientRequest::Command { ticket, command },
                Ok(Request::Trace { ticket, file }) => {
                    let file = std::path::absolute(&file).unwrap_or(file);
                    ClientRequest::Trace { ticket, file, steps: TRACE_STEPS }
                }
                Ok(Request::Seek(_)) => continue,
                Err(_) => {
                    requests = never();
                    continue;
                }
            },
        };
        if wire::write(stream, &request).is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Pulse, Snapshot};

    #[test]
    fn pulses_follow_a_large_snapshot() {
        let (near, far) = UnixStream::pair().unwrap();
        let (feed, _watch) = open(near);
        let mut outgoing = Reader::new(&far, wire::MESSAGE_LIMIT);
        let mut answer = |expected: ClientRequest, response: ClientResponse| {
            assert_eq!(outgoing.read().unwrap(), Some(expected));
            wire::write(&far, &response).unwrap();
        };
        let large = Snapshot { schema: "x".repeat(15 << 20), ..Snapshot::default() };
        let later = Pulse { step: 7, ..large.pulse() };

        answer(ClientRequest::Watch, ClientResponse::Snapshot(large.into()));
        assert!(matches!(feed.updates.recv(), Ok(Update::Snapshot(_))));
        answer(ClientRequest::Pulse, ClientResponse::Pulse(later.clone()));
        assert!(matches!(feed.updates.recv(), Ok(Update::Pulse(pulse)) if pulse == later));
        answer(ClientRequest::Pulse, ClientResponse::Snapshot(Arc::default()));
        assert!(matches!(feed.updates.recv(), Ok(Update::Snapshot(_))));
        // On a busy machine a pulse may be asked for first; the whole pause would hold a dozen.
        let mut later_requests =
            std::iter::from_fn(|| outgoing.read::<ClientRequest>().unwrap()).take(5);
        assert!(later_requests.any(|request| request == ClientRequest::Watch));
    }
}

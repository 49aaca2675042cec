//! Turns a supervisor's socket into a feed for the screen.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, at, bounded, never, select, unbounded};

use super::feed::{Feed, Origin, Update};
use crate::error::RunResult;
use crate::profile::Snapshot;
use crate::protocol::ClientRequest;
use crate::transport::delta::Delta;
use crate::transport::wire::{self, ANSWER_LIMIT, ClientResponse, Reader};

const REFRESH: Duration = Duration::from_secs(1);
/// Before the first step there are no figures to send, and the user is waiting for the screen.
const REFRESH_WHILE_LOADING: Duration = Duration::from_millis(250);

/// What is known of a run after its screen has closed.
pub struct Watch {
    /// Receives the run's result, or `None` if the supervisor ended without giving one.
    pub ended: Receiver<Option<RunResult>>,
    pub outgoing: Sender<ClientRequest>,
    latest: Arc<Mutex<Arc<Snapshot>>>,
    stream: Arc<UnixStream>,
}

impl Watch {
    pub fn latest(&self) -> Arc<Snapshot> {
        self.latest.lock().map(|latest| latest.clone()).unwrap_or_default()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }
}

/// The client's copy of the supervisor's snapshot.
#[derive(Default)]
struct Mirror {
    snapshot: Arc<Snapshot>,
    /// The snapshot before, and the delta from it. The screen has usually let go of that one, and
    /// patching it twice is far cheaper than copying the one that the screen still holds.
    spare: Option<(Arc<Snapshot>, Box<Delta>)>,
}

impl Mirror {
    fn advance(&mut self, delta: Box<Delta>) -> Option<()> {
        let spare =
            self.spare.take().and_then(|(old, last)| last.applied_to(Arc::into_inner(old)?));
        let next = delta.applied_to(spare.unwrap_or_else(|| Snapshot::clone(&self.snapshot)))?;
        self.spare = Some((std::mem::replace(&mut self.snapshot, next.into()), delta));
        Some(())
    }
}

pub fn open(stream: UnixStream) -> (Feed, Watch) {
    let stream = Arc::new(stream);
    // The channel is bounded, so that requests for snapshots stop when the screen stops reading.
    let (update_sender, updates) = bounded(2);
    let (requests, request_queue) = unbounded();
    let (periods, period_queue) = unbounded();
    let (end, ended) = bounded(1);
    let latest = Arc::<Mutex<_>>::default();
    let watch =
        Watch { ended, outgoing: requests.clone(), latest: latest.clone(), stream: stream.clone() };

    let writer = stream.clone();
    thread::spawn(move || send_requests(&writer, &request_queue, &period_queue));
    thread::spawn(move || {
        let mut reader = Reader::new(&*stream, ANSWER_LIMIT);
        let mut mirror = Mirror::default();
        let ending = loop {
            match reader.read() {
                Ok(Some(ClientResponse::Snapshot(snapshot))) => {
                    mirror = Mirror { snapshot, spare: None }
                }
                Ok(Some(ClientResponse::Delta(delta))) => {
                    let Some(()) = mirror.advance(delta) else { break None };
                }
                Ok(Some(ClientResponse::Reply { ticket, outcome })) => {
                    _ = update_sender.send(Update::Reply { ticket, outcome });
                    continue;
                }
                Ok(Some(ClientResponse::Ended(ending))) => break Some(ending),
                Ok(Some(_)) => continue,
                Ok(None) | Err(_) => break None,
            }
            let snapshot = &mirror.snapshot;
            _ = latest.lock().map(|mut latest| *latest = snapshot.clone());
            if update_sender.send(Update::Snapshot(snapshot.clone())).is_ok() {
                let is_loading = snapshot.steps.is_empty();
                _ = periods.send(if is_loading { REFRESH_WHILE_LOADING } else { REFRESH });
            }
        };
        let _ = end.send(ending);
        let _ = update_sender.send(Update::Closed);
    });
    (Feed { origin: Origin::Live, updates, requests }, watch)
}

/// Sends the screen's requests. Each delivered snapshot gives the period after which to ask again.
fn send_requests(
    stream: &UnixStream,
    requests: &Receiver<ClientRequest>,
    periods: &Receiver<Duration>,
) {
    let mut asked_at = Instant::now();
    let mut next_watch = at(asked_at);
    loop {
        let request = select! {
            recv(next_watch) -> _ => {
                (asked_at, next_watch) = (Instant::now(), never());
                ClientRequest::Watch
            }
            recv(periods) -> period => {
                let Ok(period) = period else { return };
                next_watch = at(asked_at + period);
                continue;
            }
            recv(requests) -> request => {
                let Ok(request) = request else { return };
                request
            }
        };
        if wire::write(stream, &request).is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::synthetic::Job;

    #[test]
    fn the_mirror_is_right_whether_or_not_the_screen_holds_on_to_snapshots() {
        let (mut job, mut mirror, mut held) = (Job::new(2, 2), Mirror::default(), Vec::new());
        for step in 0..40 {
            job.train(1, |_, sample| sample.modules[0].time_ns.as_mut().unwrap().forward += step);
            job.tell(crate::protocol::Event::Log(step.to_string()));
            let whole = job.profile.snapshot();
            mirror.advance(Delta::new(&mirror.snapshot, &whole).into()).unwrap();
            assert_eq!(*mirror.snapshot, whole);
            held.extend((step % 5 == 0).then(|| (mirror.snapshot.clone(), whole)));
        }
        assert!(held.iter().all(|(snapshot, whole)| **snapshot == *whole));
    }

    #[test]
    fn the_feed_gives_whole_snapshots_and_closes_on_a_delta_that_does_not_fit() {
        let (near, far) = UnixStream::pair().unwrap();
        let (feed, watch) = open(near);
        let mut requests = Reader::new(&far, wire::MESSAGE_LIMIT);
        let mut answer = |response: ClientResponse| {
            assert_eq!(requests.read().unwrap(), Some(ClientRequest::Watch));
            wire::write(&far, &response).unwrap();
            match feed.updates.recv().unwrap() {
                Update::Snapshot(snapshot) => Some(Arc::unwrap_or_clone(snapshot)),
                _ => None,
            }
        };
        let delta =
            |old: &Snapshot, new: &Snapshot| ClientResponse::Delta(Delta::new(old, new).into());
        let [first, second, other] =
            [0, 3, 9].map(|steps| Job::new(2, 1).trained(steps).snapshot());

        assert_eq!(answer(ClientResponse::Snapshot(first.clone().into())).as_ref(), Some(&first));
        assert_eq!(answer(delta(&first, &second)).as_ref(), Some(&second));
        assert_eq!(answer(delta(&other, &Job::new(2, 1).trained(10).snapshot())), None);
        assert_eq!((watch.ended.recv().unwrap(), &*watch.latest()), (None, &second));
    }
}

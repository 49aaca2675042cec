//! A rank's line to the supervisor. Threads of its own do the I/O, so training never waits for it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use super::ffi::exit_now;
use crate::protocol::{self, Event, Order};

const HEARTBEAT: Duration = Duration::from_millis(200);
/// Beyond this many unsent events, samples are dropped. Nothing else ever is.
const BACKLOG: usize = 64;

/// What a rank waits for.
#[derive(Clone, Copy)]
pub enum Wait {
    Gather = 1,
    Reduce,
    Receive,
    Send,
    StepEnd,
    /// NCCL holds up the GPU and not the host, which then waits for the GPU as a whole.
    Gpu,
}

/// Where the training thread is, for the heartbeat to read. 0 is none, in each field.
#[derive(Default)]
pub struct Activity {
    step: AtomicU64,
    module: AtomicU64,
    waiting: AtomicU64,
    paths: OnceLock<Vec<String>>,
}

impl Activity {
    pub fn name_modules(&self, paths: Vec<String>) {
        self.paths.get_or_init(|| paths);
    }

    pub fn set_step(&self, step: u64) {
        self.step.store(step, Relaxed);
    }

    pub fn set_module(&self, node: Option<usize>) {
        self.module.store(node.map_or(0, |node| node as u64 + 1), Relaxed);
    }

    pub fn module(&self) -> Option<usize> {
        (self.module.load(Relaxed) as usize).checked_sub(1)
    }

    pub fn set_waiting(&self, wait: Option<Wait>) {
        self.waiting.store(wait.map_or(0, |wait| wait as u64), Relaxed);
    }

    pub fn read(&self) -> protocol::Activity {
        let waits = [
            "gather",
            "reduce",
            "receive",
            "send",
            "the step's final all-reduce",
            "the GPU's queue",
        ];
        protocol::Activity {
            step: self.step.load(Relaxed),
            module: self.module().and_then(|node| self.paths.get()?.get(node).cloned()),
            waiting: (self.waiting.load(Relaxed) as usize)
                .checked_sub(1)
                .map(|wait| waits[wait].into()),
        }
    }
}

pub struct Reporter {
    events: Sender<Event>,
    written: Receiver<()>,
    pub orders: Receiver<Order>,
    pub activity: Arc<Activity>,
}

impl Reporter {
    /// From here on, the process ends if the supervisor goes away.
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).context("the supervisor cannot be reached")?;
        let (events, unsent) = unbounded();
        let (received, orders) = unbounded();
        let (finished, written) = bounded::<()>(0);
        let activity = Arc::<Activity>::default();
        let (reading, watched) = (stream.try_clone()?, activity.clone());
        std::thread::Builder::new().name("reporter".into()).spawn(move || {
            if write_events(stream, &unsent, &watched).is_err() {
                exit_now(1);
            }
            drop(finished);
        })?;
        std::thread::Builder::new().name("orders".into()).spawn(move || {
            let lines = BufReader::new(reading).lines().map_while(Result::ok);
            for order in lines.map_while(|line| serde_json::from_str(&line).ok()) {
                let _ = received.send(order);
            }
            exit_now(1)
        })?;
        Ok(Self { events, written, orders, activity })
    }

    pub fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub fn is_behind(&self) -> bool {
        self.events.len() > BACKLOG
    }

    /// Returns once every event has been written.
    pub fn close(self) {
        drop(self.events);
        let _ = self.written.recv();
    }
}

fn write_events(
    mut stream: UnixStream,
    unsent: &Receiver<Event>,
    activity: &Activity,
) -> Result<()> {
    let mut line = Vec::new();
    // The hello comes before any heartbeat.
    let mut event = unsent.recv()?;
    let mut next_beat = Instant::now() + HEARTBEAT;
    loop {
        line.clear();
        serde_json::to_writer(&mut line, &event)?;
        line.push(b'\n');
        stream.write_all(&line)?;
        event = match unsent.recv_deadline(next_beat) {
            Ok(event) => event,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                next_beat = Instant::now() + HEARTBEAT;
                Event::Activity(activity.read())
            }
        };
    }
}

pub fn unix_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

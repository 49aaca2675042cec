//! A rank's connection to the supervisor. Separate threads do the I/O, so training never waits.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use crate::engine::ffi::cuda::allocator_bytes;
use crate::engine::ffi::exit_now;
use crate::engine::probes::Activity;
use crate::host::resources::resident_memory;
use crate::protocol::{Command, Event, MemoryReading, RankCommand};

const HEARTBEAT: Duration = Duration::from_millis(200);
const MEMORY_EVERY: Duration = Duration::from_secs(1);
/// Beyond this many unsent events, samples are dropped. Replies and errors never are.
const BACKLOG: usize = 64;

pub struct Reporter {
    next_reading: Cell<Instant>,
    events: Sender<Event>,
    writer: JoinHandle<()>,
    pub commands: Receiver<RankCommand>,
    /// Whether `stop` is among the commands that have come.
    pub has_stop: Arc<AtomicBool>,
    pub activity: Arc<Activity>,
}

impl Reporter {
    /// Connects to the supervisor. From then on, the process exits if the supervisor goes away.
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).context("the supervisor cannot be reached")?;
        let (events, unsent) = unbounded();
        let (received, commands) = unbounded();
        let activity = Arc::<Activity>::default();
        let (reading, watched) = (stream.try_clone()?, activity.clone());
        let writer = Builder::new().name("reporter".into()).spawn(move || {
            if write_events(stream, &unsent, &watched).is_err() {
                exit_now(1);
            }
        })?;
        let has_stop = Arc::<AtomicBool>::default();
        let stop_seen = has_stop.clone();
        Builder::new().name("commands".into()).spawn(move || {
            let lines = BufReader::new(reading).lines().map_while(Result::ok);
            for command in lines.map_while(|line| serde_json::from_str::<RankCommand>(&line).ok()) {
                let is_stop = command.command == Command::Stop;
                let _ = received.send(command);
                stop_seen.fetch_or(is_stop, Ordering::Release);
            }
            exit_now(1)
        })?;
        Ok(Self {
            events,
            writer,
            commands,
            has_stop,
            activity,
            next_reading: Instant::now().into(),
        })
    }

    pub fn send(&self, event: Event) {
        // A report comes at the end of a step, when no activations are held.
        let reading = match &event {
            Event::Report(report) if Instant::now() >= self.next_reading.get() => {
                self.next_reading.set(Instant::now() + MEMORY_EVERY);
                let (resident, allocator) = (None, allocator_bytes());
                report.steps.last().map(|it| MemoryReading { step: it.step, resident, allocator })
            }
            _ => None,
        };
        for event in [event].into_iter().chain(reading.map(Event::Memory)) {
            let _ = self.events.send(event);
        }
    }

    pub fn is_behind(&self) -> bool {
        self.events.len() > BACKLOG
    }

    /// Returns once every event has been written.
    pub fn close(self) {
        drop(self.events);
        let _ = self.writer.join();
    }
}

fn write_events(
    mut stream: UnixStream,
    unsent: &Receiver<Event>,
    activity: &Activity,
) -> Result<()> {
    // The hello comes before any heartbeat.
    let mut event = unsent.recv()?;
    let mut next_beat = Instant::now() + HEARTBEAT;
    loop {
        // Reading /proc is left to this thread.
        if let Event::Memory(reading) = &mut event {
            reading.resident = resident_memory();
        }
        stream.write_all((serde_json::to_string(&event)? + "\n").as_bytes())?;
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

//! A rank's connection to the supervisor. Separate threads do the I/O, so training never waits.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use crate::engine::ffi::exit_now;
use crate::engine::probes::Activity;
use crate::host::resources::resident_memory;
use crate::protocol::{Event, MemoryReading, RankCommand};

const HEARTBEAT: Duration = Duration::from_millis(200);
const MEMORY_EVERY: Duration = Duration::from_secs(1);
/// Beyond this many unsent events, samples are dropped. Replies and errors never are.
const BACKLOG: usize = 64;

pub struct Reporter {
    events: Sender<Event>,
    writer: JoinHandle<()>,
    pub commands: Receiver<RankCommand>,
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
        Builder::new().name("commands".into()).spawn(move || {
            let lines = BufReader::new(reading).lines().map_while(Result::ok);
            for command in lines.map_while(|line| serde_json::from_str(&line).ok()) {
                let _ = received.send(command);
            }
            exit_now(1)
        })?;
        Ok(Self { events, writer, commands, activity })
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
        let _ = self.writer.join();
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
    let mut next_reading = Instant::now();
    loop {
        line.clear();
        serde_json::to_writer(&mut line, &event)?;
        line.push(b'\n');
        stream.write_all(&line)?;
        // A report comes at the end of a step, so the memory is about that between steps.
        if let Event::Report(report) = &event
            && let Some(last) = report.steps.last().filter(|_| Instant::now() >= next_reading)
        {
            next_reading = Instant::now() + MEMORY_EVERY;
            let (step, resident) = (last.step, resident_memory());
            event = Event::Memory(MemoryReading { step, resident, allocator: None });
            continue;
        }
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

//! Writes a run's recording and its TensorBoard scalars, on a thread, so that a slow disk holds up
//! nothing else.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use serde::Serialize;

use super::rate_limit::RateLimit;
use super::segments::SegmentedFile;
use crate::diagnose::late_ranks;
use crate::export::tensorboard;
use crate::profile::Profile;
use crate::protocol::{Event, Record, Report, Scalar, State, VALIDATION_LOSS};
use crate::store::v2::{KEYFRAME, Keyframe};

/// The recording's name in the run's folder.
pub const FILE_NAME: &str = "recording.jsonl";
const QUEUE: usize = 4096;
/// Lets the lines of many ranks gather, so that each does not cost a wake-up and a write.
const PAUSE_AFTER_FLUSH: Duration = Duration::from_millis(25);

/// The limits on a recording's size, in bytes.
#[derive(Clone, Copy)]
pub struct Limits {
    /// A file past this is cut down at its next keyframe.
    pub file: u64,
    /// The events between two keyframes, and the samples that are written before any is left out.
    pub segment_bytes: u64,
    pub samples_per_s: u64,
}

pub const LIMITS: Limits =
    Limits { file: 24 << 20, segment_bytes: 4 << 20, samples_per_s: 64 << 10 };

enum Chunk {
    Record(Vec<u8>),
    Keyframe(Vec<u8>),
    Scalars { at_ns: u64, bytes: Vec<u8> },
}

pub struct Recorder {
    queue: Sender<Chunk>,
    /// The writing thread, or `None` once it has failed.
    writer: Option<JoinHandle<io::Result<()>>>,
    limits: Limits,
    samples: RateLimit,
    /// A separate limit for samples with counts alone, so they cannot crowd out timed samples.
    counts: RateLimit,
    details: RateLimit,
    /// A flood of output must not push the steps out of the file.
    log: RateLimit,
    until_keyframe: u64,
    /// Whether rate limits left events out since the last keyframe. A full queue sets `lost`.
    thinned: bool,
    lost: bool,
    charted_step: u64,
    /// The late ranks in the heartbeats last written, and how long the step had taken then.
    stall: (Vec<Option<u32>>, u64),
}

impl Recorder {
    pub fn start(folder: &Path, limits: Limits) -> Self {
        let (queue, chunks) = crossbeam_channel::bounded(QUEUE);
        // Create the file before the thread, since a run that is refused removes its folder.
        let file_segments = SegmentedFile::create(folder.join(FILE_NAME), limits.file);
        let scalars = folder.join("tensorboard");
        Self {
            queue,
            writer: Some(thread::spawn(move || write(file_segments?, &scalars, &chunks))),
            limits,
            samples: RateLimit::new(limits.segment_bytes, limits.samples_per_s),
            counts: RateLimit::new(limits.segment_bytes / 4, limits.samples_per_s / 4),
            details: RateLimit::new(limits.segment_bytes / 4, limits.samples_per_s / 4),
            log: RateLimit::new(limits.segment_bytes / 4, limits.samples_per_s / 64),
            until_keyframe: limits.segment_bytes,
            thinned: false,
            lost: false,
            charted_step: 0,
            stall: Default::default(),
        }
    }

    /// Records an event after the profile has taken it. Returns one warning if writing fails.
    pub fn record(&mut self, record: &Record, profile: &Profile) -> Option<String> {
        if self.writer.as_ref()?.is_finished() {
            return complaint(self.writer.take()?);
        }
        let heartbeats = self.heartbeats_before(record, profile);
        let own = record.event.is_recorded().then_some(record);
        for record in heartbeats.iter().chain(own) {
            let Some(line) = self.line(record) else { continue };
            self.until_keyframe = self.until_keyframe.saturating_sub(line.len() as u64);
            self.lost = self.lost || self.queue.try_send(Chunk::Record(line)).is_err();
        }
        let keyframe_due = if self.lost { self.queue.is_empty() } else { self.until_keyframe == 0 };
        if keyframe_due {
            let line = keyframe_line(profile);
            self.until_keyframe = self.limits.segment_bytes.max(line.len() as u64);
            self.lost = self.queue.try_send(Chunk::Keyframe(line)).is_err();
            self.thinned = false;
        }
        self.chart(record, profile);
        None
    }

    /// Waits for the disk. The recording then ends with exactly this profile.
    pub fn finish(self, profile: &Profile) -> Option<String> {
        // A failure and a stall are placed by the last heartbeats, which only a keyframe holds.
        if self.thinned || self.lost || profile.state() == State::Failed || !self.stall.0.is_empty()
        {
            // If the writer has gone, its error is reported below.
            _ = self.queue.send(Chunk::Keyframe(keyframe_line(profile)));
        }
        drop(self.queue);
        complaint(self.writer?)
    }

    /// The heartbeats to write before this record, if any: when the late ranks change, when a stall
    /// has doubled in length, and before a report that may end the stall.
    fn heartbeats_before(&mut self, record: &Record, profile: &Profile) -> Option<Record> {
        let (heartbeats, (written_late, written_ns)) = (&profile.liveness.heartbeats, &self.stall);
        let is_stale = match record.event {
            Event::Tick => heartbeats.taken_ns / 2 >= *written_ns,
            Event::Report(_) if !written_late.is_empty() => heartbeats.taken_ns != *written_ns,
            _ => return None,
        };
        let late = late_ranks(profile);
        if late == *written_late && (late.is_empty() || !is_stale) {
            return None;
        }
        self.stall = (late, heartbeats.taken_ns);
        Some(Record {
            at_ns: record.at_ns,
            rank: None,
            event: Event::Heartbeats(heartbeats.clone()),
        })
    }

    fn line(&mut self, record: &Record) -> Option<Vec<u8>> {
        let (rate_limit, step) = match &record.event {
            _ if self.lost => return None,
            Event::Report(report) if let Some(sample) = &report.sample => {
                let timed = !sample.phases.is_empty();
                (if timed { &mut self.samples } else { &mut self.counts }, sample.step)
            }
            Event::Details(_)
            | Event::Memory(_)
            | Event::Compilation(_)
            | Event::Kernels(_)
            | Event::Scalars(_) => (&mut self.details, 0),
            Event::Log(_) => (&mut self.log, 0),
            _ => return Some(json_line("", record, "")),
        };
        if rate_limit.admits(record.at_ns, record.rank, step) {
            let line = json_line("", record, "");
            rate_limit.charge(line.len());
            return Some(line);
        }
        self.thinned = true;
        let Event::Report(report) = &record.event else { return None };
        let steps = Report { steps: report.steps.clone(), sample: None, dropped: report.dropped };
        Some(json_line("", &Record { event: Event::Report(steps.into()), ..*record }, ""))
    }

    fn chart(&mut self, &Record { at_ns, ref event, .. }: &Record, profile: &Profile) {
        if let Event::Scalars(scalars) = event {
            for Scalar { name, step, value } in
                scalars.iter().filter(|it| it.name == VALIDATION_LOSS)
            {
                let bytes = tensorboard::summary(at_ns, *step, &[(name, Some(value.0))]);
                _ = self.queue.try_send(Chunk::Scalars { at_ns, bytes });
            }
        }
        let steps = &profile.series.steps;
        let new = steps.iter().rev().take_while(|step| step.step > self.charted_step).count();
        let new_steps = steps.range(steps.len() - new..);
        let bytes = new_steps.flat_map(|step| tensorboard::scalars(at_ns, step)).collect();
        if new > 0 && self.queue.try_send(Chunk::Scalars { at_ns, bytes }).is_ok() {
            self.charted_step = steps[steps.len() - 1].step;
        }
    }
}

fn keyframe_line(profile: &Profile) -> Vec<u8> {
    json_line(KEYFRAME, &Keyframe::from(profile), "}")
}

fn json_line(before: &str, value: &impl Serialize, after: &str) -> Vec<u8> {
    let mut line = Vec::from(before);
    serde_json::to_writer(&mut line, value).expect("every key is a string");
    line.extend(after.bytes().chain([b'\n']));
    line
}

fn complaint(writer: JoinHandle<io::Result<()>>) -> Option<String> {
    let error = writer.join().ok()?.err()?;
    Some(format!("the recording and the TensorBoard file end here, but the run goes on: {error}"))
}

fn write(
    mut file_segments: SegmentedFile,
    scalars_folder: &Path,
    chunks: &Receiver<Chunk>,
) -> io::Result<()> {
    let mut scalars = None;
    for chunk in chunks {
        match chunk {
            Chunk::Record(line) => file_segments.append(&line)?,
            Chunk::Keyframe(line) => file_segments.append_keyframe(&line)?,
            Chunk::Scalars { at_ns, bytes } => match &mut scalars {
                Some(file) => file,
                None => scalars.insert(create_event_file(scalars_folder, at_ns)?),
            }
            .write_all(&bytes)?,
        }
        if chunks.is_empty() {
            file_segments.file.flush()?;
            thread::sleep(PAUSE_AFTER_FLUSH);
        }
    }
    file_segments.file.flush()
}

fn create_event_file(folder: &Path, at_ns: u64) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let mut file = File::create(folder.join(tensorboard::file_name(at_ns)))?;
    file.write_all(&tensorboard::opening(at_ns))?;
    Ok(file)
}

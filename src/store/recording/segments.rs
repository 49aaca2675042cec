//! The recording's file, which sheds its oldest events to stay within its size.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use crate::fs::write_atomically;
use crate::store::v2::SCHEMA;

/// The size limit grows to hold this many keyframes, or a large model would keep only its last.
const FEWEST_KEYFRAMES: u64 = 8;

pub struct SegmentedFile {
    path: PathBuf,
    pub file: BufWriter<File>,
    length: u64,
    limit: u64,
    keyframes: Vec<Mark>,
}

#[derive(Clone, Copy)]
struct Mark {
    /// The keyframe's number among all that were ever written.
    number: u64,
    start: u64,
    length: u64,
}

fn header() -> String {
    format!("{{\"schema\":\"{SCHEMA}\"}}\n")
}

impl SegmentedFile {
    pub fn create(path: PathBuf, limit: u64) -> io::Result<Self> {
        let file = BufWriter::new(File::create(&path)?);
        let mut file_segments = Self { path, file, length: 0, limit, keyframes: Vec::new() };
        file_segments.append(header().as_bytes())?;
        Ok(file_segments)
    }

    pub fn append(&mut self, line: &[u8]) -> io::Result<()> {
        self.length += line.len() as u64;
        self.file.write_all(line)
    }

    pub fn append_keyframe(&mut self, line: &[u8]) -> io::Result<()> {
        let number = self.keyframes.last().map_or(0, |last| last.number + 1);
        self.keyframes.push(Mark { number, start: self.length, length: line.len() as u64 });
        self.append(line)?;
        self.limit = self.limit.max(FEWEST_KEYFRAMES * line.len() as u64);
        if self.length > self.limit { self.shed() } else { Ok(()) }
    }

    /// Keeps the newest events in half of the limit, and keyframes of the rest in a quarter.
    fn shed(&mut self) -> io::Result<()> {
        self.file.flush()?;
        let old = self.keyframes.partition_point(|mark| self.length - mark.start > self.limit / 2);
        let mut recent = self.keyframes.split_off(old.min(self.keyframes.len() - 1));
        thin(&mut self.keyframes, recent[0].number, self.limit / 4);
        let tail = Mark { length: self.length - recent[0].start, ..recent[0] };

        let mut source = File::open(&self.path)?;
        write_atomically(&self.path, |file| {
            file.write_all(header().as_bytes())?;
            self.keyframes.iter().chain([&tail]).try_for_each(|mark| {
                source.seek(SeekFrom::Start(mark.start))?;
                io::copy(&mut (&source).take(mark.length), file).map(drop)
            })
        })
        .map_err(io::Error::other)?;

        let mut start = header().len() as u64;
        for mark in &mut self.keyframes {
            (mark.start, start) = (start, start + mark.length);
        }
        recent.iter_mut().for_each(|mark| mark.start -= tail.start - start);
        self.keyframes.append(&mut recent);
        self.length = start + tail.length;
        self.file = BufWriter::new(File::options().append(true).open(&self.path)?);
        Ok(())
    }
}

/// Drops the keyframe that leaves the smallest gap, so that the others stay spread over the run.
fn thin(marks: &mut Vec<Mark>, next_number: u64, room: u64) {
    while marks.iter().map(|mark| mark.length).sum::<u64>() > room {
        let after = |place: usize| marks.get(place + 1).map_or(next_number, |mark| mark.number);
        let crowded = (1..marks.len()).min_by_key(|&place| after(place) - marks[place - 1].number);
        marks.remove(crowded.unwrap_or(0));
    }
}

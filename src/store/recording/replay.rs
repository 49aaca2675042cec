//! A recording as frames to step through: one each time every rank has completed more steps.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{KEYFRAME, SCHEMA};
use crate::profile::{Keyframe, Profile, Snapshot};
use crate::store::snapshot::check_schema;

/// Going back replays from a bookmark. There are at most this many, at least this far apart.
const BOOKMARKS: usize = 32;
const BOOKMARK_BYTES: usize = 1 << 20;

pub struct Replay {
    bytes: Vec<u8>,
    /// Where each frame's last line ends.
    frames: Vec<usize>,
    bookmarks: Vec<Cursor>,
    cursor: Cursor,
}

/// The profile that the lines before `offset` give.
#[derive(Clone)]
struct Cursor {
    offset: usize,
    profile: Profile,
}

impl Replay {
    /// Stands at the last frame. The error goes on from the file's name.
    pub fn new(bytes: Vec<u8>) -> Result<Self, String> {
        let header = line_at(&bytes, 0);
        check_schema(header, SCHEMA)?;
        if serde_json::from_slice::<IgnoredAny>(header).is_err() {
            return Err("is damaged at line 1; a recording has one JSON value a line".into());
        }
        let mut cursor = Cursor { offset: header.len(), profile: Profile::default() };
        let mut bookmarks = vec![cursor.clone()];
        let spacing = BOOKMARK_BYTES.max(bytes.len() / BOOKMARKS);
        let mut frames = Vec::new();
        for lines_read in 1.. {
            let (line, step) = (line_at(&bytes, cursor.offset), cursor.profile.step());
            match cursor.read(line) {
                _ if line.is_empty() => break,
                Ok(()) => {}
                // The writer died in the middle of a line, or is still at it.
                Err(_) if !line.ends_with(b"\n") => break,
                Err(error) => return Err(damage(lines_read, &error)),
            }
            if cursor.profile.step() == step {
                continue;
            }
            frames.push(cursor.offset);
            if cursor.offset >= bookmarks[bookmarks.len() - 1].offset + spacing {
                bookmarks.push(cursor.clone());
            }
        }
        frames.pop();
        frames.push(cursor.offset);
        Ok(Self { bytes, frames, bookmarks, cursor })
    }

    /// At least one.
    pub fn frames(&self) -> usize {
        self.frames.len()
    }

    /// A frame past the last is the last.
    pub fn snapshot(&mut self, frame: usize) -> Snapshot {
        let goal = self.frames[frame.min(self.frames.len() - 1)];
        let nearest = &self.bookmarks[self.bookmarks.partition_point(|b| b.offset <= goal) - 1];
        if !(nearest.offset..=goal).contains(&self.cursor.offset) {
            self.cursor = nearest.clone();
        }
        while self.cursor.offset < goal {
            let line = line_at(&self.bytes, self.cursor.offset);
            self.cursor.read(line).expect("the line has been read before");
        }
        self.cursor.profile.snapshot()
    }
}

impl Cursor {
    fn read(&mut self, line: &[u8]) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Line {
            keyframe: Keyframe,
        }
        if line.starts_with(KEYFRAME.as_bytes()) {
            self.profile = serde_json::from_slice::<Line>(line)?.keyframe.into();
        } else if !line.trim_ascii().is_empty() {
            self.profile.apply(&serde_json::from_slice(line)?);
        }
        self.offset += line.len();
        Ok(())
    }
}

/// With its line end.
fn line_at(bytes: &[u8], offset: usize) -> &[u8] {
    bytes[offset..].split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default()
}

fn damage(lines_read: usize, error: &serde_json::Error) -> String {
    let error = error.to_string();
    let cause = error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause);
    format!(
        "is damaged at line {}: {cause}; a copy made with `head -n {lines_read}` will open",
        lines_read + 1
    )
}

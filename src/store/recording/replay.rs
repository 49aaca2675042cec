//! A recording as frames to step through: one each time every rank has completed more steps,
//! and some for each stall.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::diagnose;
use crate::profile::{Profile, Snapshot};
use crate::protocol::{Event, Record};
use crate::store::snapshot::{check_schema, schema_of};
use crate::store::v1::{self, ProseFindings};
use crate::store::v2::{KEYFRAME, Keyframe, SCHEMA};

/// Seeking back replays from a bookmark. These bound the bookmarks' number and spacing.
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
    /// `Some` in a recording of format 1.
    prose: Option<ProseFindings>,
}

impl Replay {
    /// Opens at the last frame. An error's text is meant to follow the file's name.
    pub fn new(bytes: Vec<u8>) -> Result<Self, String> {
        let header = line_at(&bytes, 0);
        let is_v1 = schema_of(header).is_some_and(|schema| schema == v1::SCHEMA);
        check_schema(header, if is_v1 { v1::SCHEMA } else { SCHEMA })?;
        if serde_json::from_slice::<IgnoredAny>(header).is_err() {
            return Err("is damaged at line 1; a recording has one JSON value a line".into());
        }
        let mut cursor = Cursor {
            offset: header.len(),
            profile: Profile::default(),
            prose: is_v1.then(ProseFindings::default),
        };
        let mut bookmarks = vec![cursor.clone()];
        let spacing = BOOKMARK_BYTES.max(bytes.len() / BOOKMARKS);
        let (mut frames, mut ends_in_stall) = (Vec::new(), false);
        for lines_read in 1.. {
            let (line, step) = (line_at(&bytes, cursor.offset), cursor.profile.step);
            match cursor.read(line) {
                _ if line.is_empty() => break,
                Ok(false) if cursor.profile.step == step => continue,
                Ok(shows_stall) => ends_in_stall = shows_stall,
                // The writer died in the middle of a line, or is still at it.
                Err(_) if !line.ends_with(b"\n") => break,
                Err(error) => return Err(damage(lines_read, &error)),
            }
            frames.push(cursor.offset);
            if cursor.offset >= bookmarks[bookmarks.len() - 1].offset + spacing {
                bookmarks.push(cursor.clone());
            }
        }
        frames.pop_if(|last| !ends_in_stall || *last == cursor.offset);
        frames.push(cursor.offset);
        Ok(Self { bytes, frames, bookmarks, cursor })
    }

    /// The number of frames, which is at least one.
    pub fn frames(&self) -> usize {
        self.frames.len()
    }

    /// The snapshot at a frame, or at the last frame if `frame` is past the end.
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
        let Cursor { profile, prose, .. } = &self.cursor;
        let prose = prose.iter().flat_map(|it| &it.raised).map(|(_, finding)| finding.clone());
        profile.snapshot_with(prose.chain(diagnose::findings(profile)).collect())
    }
}

impl Cursor {
    /// Returns whether the line holds heartbeats that show a stall.
    fn read(&mut self, line: &[u8]) -> serde_json::Result<bool> {
        #[derive(Deserialize)]
        struct Line<T> {
            keyframe: T,
        }
        let mut has_heartbeats = false;
        if line.starts_with(KEYFRAME.as_bytes()) {
            self.profile = Profile::from(match &mut self.prose {
                Some(prose) => {
                    let mut keyframe = serde_json::from_slice::<Line<_>>(line)?.keyframe;
                    v1::migrate(&mut keyframe);
                    *prose = ProseFindings::deserialize(&keyframe)?;
                    Keyframe::deserialize(&keyframe)?
                }
                None => serde_json::from_slice::<Line<_>>(line)?.keyframe,
            });
        } else if !line.trim_ascii().is_empty() {
            match serde_json::from_slice::<Record>(line) {
                Ok(record) => {
                    self.profile.apply(&record);
                    has_heartbeats = matches!(record.event, Event::Heartbeats(_));
                }
                Err(error) => match (&mut self.prose, serde_json::from_slice(line)) {
                    (Some(prose), Ok(record)) => prose.apply(record),
                    _ => return Err(error),
                },
            }
        }
        self.offset += line.len();
        Ok(has_heartbeats && !diagnose::late_ranks(&self.profile).is_empty())
    }
}

/// The line that starts at `offset`, with its line end.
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

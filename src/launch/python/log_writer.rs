//! The process that takes a job's output, writes it to the log file, and passes its last lines on
//! to the supervisor. It keeps reading even if the file or the supervisor fails.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, mem, thread};

use crossbeam_channel::{RecvTimeoutError, bounded};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::supervisor::lines::{for_each_raw_line, pieces};

/// The variable that names the log file. A process that has it set runs as the log writer.
pub const FILE_VARIABLE: &str = "DSTOP_LOG_FILE";
/// At this size the log is rotated to `output.log.1`, which replaces the previous one.
const FILE_BYTES: u64 = 16 << 20;
/// The most lines in a batch, which is as many as a snapshot holds.
const LINES_PER_BATCH: usize = 500;
const BATCH_EVERY: Duration = Duration::from_millis(100);
/// A line that has no end yet is shown after this long.
const PARTIAL_LINE_AFTER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// If this process was started as the writer, does that work and returns true.
pub fn run_if_log_writer() -> bool {
    let Some(path) = env::var_os(FILE_VARIABLE) else { return false };
    let mut file = LogFile::new(path.into(), FILE_BYTES);
    let batch = Mutex::new(Batch::default());
    let lock = || batch.lock().expect("no holder panics");
    let (reading, ended) = bounded::<()>(0);
    // The first redaction compiles its patterns, which must not hold up the job.
    crate::redact::text("");
    let _ = writeln!(io::stdout());
    thread::scope(|scope| {
        // A supervisor that is stopped or dead holds up this thread alone.
        scope.spawn(|| {
            loop {
                let last = ended.recv_timeout(BATCH_EVERY) != Err(RecvTimeoutError::Timeout);
                let text = mem::take(&mut *lock()).into_text();
                if io::stdout().write_all(text.as_bytes()).is_err() || last {
                    break;
                }
            }
        });
        for_each_raw_line(TimedInput, |line| {
            let complaint = file.append(line);
            let mut batch = lock();
            complaint.as_deref().into_iter().chain(pieces(line)).for_each(|line| batch.push(line));
        });
        drop(reading);
    });
    true
}

/// Standard input, with a timeout.
struct TimedInput;

impl Read for TimedInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let input = io::stdin();
        match poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&PARTIAL_LINE_AFTER))? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => Ok(rustix::io::read(&input, buffer)?),
        }
    }
}

/// The newest lines that the supervisor has yet to get.
#[derive(Default)]
struct Batch {
    lines: VecDeque<String>,
    left_out: u64,
}

impl Batch {
    fn push(&mut self, line: &str) {
        if self.lines.len() == LINES_PER_BATCH {
            self.lines.pop_front();
            self.left_out += 1;
        }
        self.lines.push_back(format!("{line}\n"));
    }

    fn into_text(self) -> String {
        let count = self.left_out;
        let note = (count > 0).then(|| format!("dstop: {count} lines came too fast to show\n"));
        note.into_iter().chain(self.lines).collect()
    }
}

struct LogFile {
    path: PathBuf,
    limit: u64,
    file: Option<File>,
    length: u64,
    /// How many lines could not be written since the last successful write.
    lost: u64,
    complained: bool,
}

impl LogFile {
    fn new(path: PathBuf, limit: u64) -> Self {
        let mut log = Self { path, limit, file: None, length: 0, lost: 0, complained: false };
        // Create the file now. A failure is reported when the first line is written.
        let _ = log.write("");
        log
    }

    /// Appends a line. Returns a warning at the first failure; later lines are still tried.
    fn append(&mut self, line: &str) -> Option<String> {
        let written = match self.lost {
            0 => self.write(line),
            lost => self.write(&format!("\ndstop: {lost} lines could not be written\n{line}")),
        };
        self.lost = if written.is_ok() { 0 } else { self.lost + 1 };
        let error = written.err().filter(|_| !mem::replace(&mut self.complained, true))?;
        Some(format!("dstop: cannot write {}, but the job goes on: {error}", self.path.display()))
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        if self.length + text.len() as u64 > self.limit {
            match fs::rename(&self.path, self.path.with_added_extension("1")) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => (self.file, self.length) = (None, 0),
            }
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(File::options().create(true).append(true).open(&self.path)?),
        };
        file.write_all(text.as_bytes())?;
        self.length += text.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_and_the_one_before_hold_the_last_lines_within_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = LogFile::new(folder.path().join("output.log"), 10);
        (100..107).for_each(|number| assert_eq!(log.append(&format!("{number}\n")), None));
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!([read("output.log.1"), read("output.log")], ["104\n105\n", "106\n"]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn a_failure_is_reported_once_and_the_gap_is_marked() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("later/output.log");
        let mut log = LogFile::new(path.clone(), 100);
        assert!(log.append("a\n").unwrap().contains("the job goes on"));
        assert_eq!(log.append("b\n"), None);
        fs::create_dir(path.parent().unwrap()).unwrap();
        assert_eq!(log.append("c\n"), None);
        assert_eq!(fs::read_to_string(path).unwrap(), "\ndstop: 2 lines could not be written\nc\n");
    }
}

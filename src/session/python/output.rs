//! A job's output behind a screen. It goes to a file, since a pipe would break the job's next
//! `print` if dstop died.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use crate::session::launcher::Site;
use crate::text::printable;

const LAST_LINES: usize = 20;
const LAST_BYTES: u64 = 8192;

pub struct Output {
    file: PathBuf,
    ended: Arc<AtomicBool>,
}

impl Output {
    pub fn capture(site: &Site, command: &mut Command) -> io::Result<Self> {
        let output = Self { file: site.dir.join("output.log"), ended: Arc::default() };
        let writer = File::options().create(true).append(true).open(&output.file)?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        let file = File::open(&output.file)?;
        site.link.capture(None, Growing { file, ended: Arc::clone(&output.ended) });
        Ok(output)
    }

    /// What the job said last, for a terminal that the screen has kept it from.
    pub fn last_words(&self) -> String {
        let mut bytes = Vec::new();
        let _ = File::open(&self.file).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LAST_BYTES)))?;
            file.take(LAST_BYTES).read_to_end(&mut bytes)
        });
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().filter_map(|line| line.rsplit('\r').next()).collect();
        let last = &lines[lines.len().saturating_sub(LAST_LINES)..];
        let quoted: String = last.iter().map(|line| format!("\n  {}", printable(line))).collect();
        format!("; its output is in {}{quoted}", self.file.display())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.ended.store(true, Ordering::Release);
    }
}

/// A file that has no end until its writer has.
struct Growing {
    file: File,
    ended: Arc<AtomicBool>,
}

impl Read for Growing {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let ended = self.ended.load(Ordering::Acquire);
            match self.file.read(buffer)? {
                0 if !ended => thread::sleep(Duration::from_millis(100)),
                count => return Ok(count),
            }
        }
    }
}

//! Acts on findings while nobody watches: `--on-finding` tells someone, `--fail-on` ends the job.

use std::collections::HashSet;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use serde_json::{Value, json};

use super::journal::Journal;
use super::launcher::{RunContext, Stop, SupervisorLink};
use crate::diagnose;
use crate::error::Failure;
use crate::export::verdict;
use crate::fs::is_stream;
use crate::profile::Snapshot;
use crate::protocol::{Event, Finding};
use crate::store::write_snapshot;
use crate::transport::wire;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long a job gets to end before it is killed. One that still moves may be saving its work.
const GRACE_IF_STUCK: Duration = Duration::from_secs(10);
pub const GRACE: Duration = Duration::from_secs(300);
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Alerts {
    fail_on: Vec<String>,
    /// Takes the findings for the program, and gives its failures.
    program: Option<(Sender<Value>, Receiver<String>)>,
    snapshot_files: Vec<PathBuf>,
    name: String,
    link: SupervisorLink,
    /// The findings that stood at the last look. One that goes and comes back is new again.
    standing: HashSet<(String, Option<String>, Option<u32>)>,
    next_look: Instant,
    fatal: Option<Finding>,
    kill_at: Option<Instant>,
}

impl Alerts {
    pub fn new(
        fail_on: Vec<String>,
        program: Option<PathBuf>,
        snapshot_files: Vec<PathBuf>,
        context: &RunContext,
    ) -> Self {
        Self {
            fail_on,
            program: program.map(start),
            snapshot_files,
            name: context.name.clone(),
            link: context.link.clone(),
            standing: HashSet::new(),
            next_look: Instant::now(),
            fatal: None,
            kill_at: None,
        }
    }

    /// Returns how the job is to be stopped, if it is.
    pub fn tick(&mut self, journal: &mut Journal) -> Option<Stop> {
        let now = Instant::now();
        if now < self.next_look || (self.fail_on.is_empty() && self.program.is_none()) {
            return None;
        }
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            return Some(Stop::Abort);
        }
        let complaints = self.program.iter().flat_map(|(_, complaints)| complaints.try_iter());
        complaints.for_each(|line| self.link.event(None, Event::Log(line)));
        let profile = &journal.profile;
        let is_new = self.fatal.is_none()
            && self.look(&diagnose::findings(profile), diagnose::may_await_unseen_rank(profile));
        self.next_look = now + LOOK_EVERY.max(now.elapsed() * 20);
        let fatal = self.fatal.as_ref().filter(|_| is_new)?;
        self.kill_at = Some(now + if fatal.is_standstill() { GRACE_IF_STUCK } else { GRACE });
        // The end of the run writes these again, unless the scheduler is quicker.
        let snapshot = journal.snapshot();
        for file in self.snapshot_files.iter().filter(|file| !is_stream(file)) {
            let _ = write_snapshot(file, &snapshot);
        }
        self.link
            .event(None, Event::Log(format!("ending the job, as --fail-on {} asks", fatal.kind)));
        Some(Stop::Finding)
    }

    /// Passes new findings on. Returns whether one of them is to end the job. A standstill that
    /// `may_pass` is not, or losing sight of another host could end healthy training.
    fn look(&mut self, findings: &[Finding], may_pass: bool) -> bool {
        let before = std::mem::take(&mut self.standing);
        let present = findings.iter().filter(|finding| !finding.past);
        for finding in present.clone() {
            let subject = (finding.kind.clone(), finding.module.clone(), finding.rank);
            if let Some((queue, _)) = self.program.as_ref().filter(|_| !before.contains(&subject)) {
                let mut input = json!(finding);
                input["run"] = json!(self.name);
                let _ = queue.send(input);
            }
            self.standing.insert(subject);
        }
        let mut certain = present.filter(|finding| !(may_pass && finding.is_standstill()));
        self.fatal = certain.find(|finding| self.is_fatal(finding)).cloned();
        self.fatal.is_some()
    }

    /// Ranks that wait in different collectives are stalled too.
    fn is_fatal(&self, finding: &Finding) -> bool {
        self.fail_on
            .iter()
            .any(|kind| *kind == finding.kind || (kind == "stall" && finding.is_standstill()))
    }

    /// Why the job was ended, if it was.
    pub fn failure(&self) -> Option<Failure> {
        let fatal = self.fatal.as_ref()?;
        let lines = verdict::in_full(fatal).join("\n");
        Some(Failure::run(format!("--fail-on found `{}`: {lines}", fatal.kind)))
    }

    /// Looks a last time, and waits for the program. Returns the run's failure, and the program's.
    pub fn finish(&mut self, snapshot: &Snapshot) -> (Option<Failure>, Vec<String>) {
        if self.fatal.is_none() {
            self.look(&snapshot.findings, false);
        }
        let Some((queue, complaints)) = self.program.take() else {
            return (self.failure(), Vec::new());
        };
        drop(queue);
        let deadline = Instant::now() + PROGRAM_TIMEOUT;
        (self.failure(), std::iter::from_fn(|| complaints.recv_deadline(deadline).ok()).collect())
    }
}

/// Runs the program for one finding after another, on a thread.
fn start(program: PathBuf) -> (Sender<Value>, Receiver<String>) {
    let ((queue, findings), (complain, complaints)) = (unbounded(), unbounded());
    thread::spawn(move || {
        for finding in findings {
            if let Err(error) = run(&program, &finding) {
                let _ =
                    complain.send(format!("--on-finding {} failed: {error}", program.display()));
            }
        }
    });
    (queue, complaints)
}

fn run(program: &Path, finding: &Value) -> io::Result<()> {
    // Unlike a pipe, a file needs no reader.
    let mut input = tempfile::tempfile()?;
    wire::write(&input, finding)?;
    input.rewind()?;
    let mut child = Command::new(program).stdin(input).stdout(Stdio::null()).spawn()?;
    let began = Instant::now();
    while child.try_wait()?.is_none() {
        if began.elapsed() > PROGRAM_TIMEOUT {
            child.kill()?;
            return child.wait().and(Err(io::Error::other("it took over a minute")));
        }
        thread::sleep(Duration::from_millis(20));
    }
    let status = child.wait()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}

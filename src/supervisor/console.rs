//! What a headless run prints. A reader that falls behind loses lines and holds nothing up.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};

use super::journal::Journal;
use super::launcher::RunKind;
use crate::export::{plain, verdict};
use crate::profile::Snapshot;
use crate::protocol::{Event, Fact, Finding, Record, State};
use crate::text::printable;

pub struct Console {
    lines: Sender<String>,
    printer: JoinHandle<()>,
    kind: RunKind,
    prints_steps: bool,
    /// The first line, held back until the engine's line that names the device has been printed.
    opening_line: Option<String>,
    lost: u64,
    began: Instant,
    next_look: Instant,
    seen_version: u64,
    last_line: String,
    paused: bool,
    late_ranks: Vec<Option<u32>>,
    findings: HashSet<(String, Option<String>, Option<u32>)>,
}

impl Console {
    pub fn new(kind: RunKind, prints_steps: bool) -> Self {
        let (lines, queue) = bounded::<String>(4096);
        let printer = thread::spawn(move || {
            for line in queue {
                let line = printable(&line);
                let _ = match kind {
                    RunKind::Ranks => io::stdout().write_all(format!("{line}\n").as_bytes()),
                    RunKind::Job => io::stderr().write_all(format!("dstop: {line}\n").as_bytes()),
                };
            }
        });
        Self {
            lines,
            printer,
            kind,
            prints_steps,
            opening_line: None,
            lost: 0,
            began: Instant::now(),
            next_look: Instant::now(),
            seen_version: 0,
            last_line: String::new(),
            paused: false,
            late_ranks: Vec::new(),
            findings: HashSet::new(),
        }
    }

    pub fn observe(&mut self, record: &Record) {
        match (&record.event, record.rank) {
            (Event::Run(run), None) if run.dir.is_some() => match self.kind {
                RunKind::Ranks => self.opening_line = Some(plain::opening_line(run)),
                RunKind::Job => self.print(plain::opening_line(run)),
            },
            (Event::Log(text), rank) => {
                let prefix = rank.map_or(String::new(), |rank| format!("[rank {rank}] "));
                text.lines().for_each(|line| self.print(format!("{prefix}{line}")));
            }
            (Event::Fact(Fact::HotLines { .. } | Fact::FreeMemory(_)), _) => {}
            (Event::Fact(_) | Event::Status(_), _) => self.next_look = Instant::now(),
            _ => {}
        }
    }

    pub fn tick(&mut self, journal: &mut Journal, at_once: bool) {
        let now = Instant::now();
        let is_due = at_once || now >= self.next_look || journal.late_ranks != self.late_ranks;
        if !is_due || journal.version == self.seen_version {
            return;
        }
        (self.seen_version, self.late_ranks) = (journal.version, journal.late_ranks.clone());
        self.report(&journal.snapshot());
        // Lines thin out as the run goes on, and never take a measurable share of a core.
        let interval =
            ((now - self.began) / 20).clamp(Duration::from_secs(1), Duration::from_secs(10));
        self.next_look = now + interval.max(now.elapsed() * 200).min(Duration::from_secs(30));
    }

    /// Prints nothing more, and returns the thread that is still printing.
    pub fn close_quietly(self) -> JoinHandle<()> {
        self.printer
    }

    /// Returns the thread that is still printing the last lines.
    pub fn close(mut self, snapshot: &Snapshot, well: bool) -> JoinHandle<()> {
        // A Python job's failure is printed last, with its cause.
        let cause = verdict::cause(snapshot).filter(|_| !well);
        self.findings.extend(cause.map(key));
        self.report(snapshot);
        verdict::lines(snapshot).into_iter().for_each(|line| self.print(line));
        let is_listed = |kind: &String| snapshot.findings.iter().any(|it| it.kind == *kind);
        let gone: BTreeSet<_> =
            self.findings.iter().map(|it| &it.0).filter(|it| !is_listed(it)).collect();
        if !gone.is_empty() {
            let kinds = Vec::from_iter(gone.into_iter().cloned()).join(", ");
            self.print(format!("findings that did not last: {kinds}"));
        }
        if well {
            self.print(plain::closing_line(snapshot));
        }
        self.printer
    }

    fn report(&mut self, snapshot: &Snapshot) {
        let line = match &snapshot.progress {
            Some(progress) => Some(plain::progress_line(progress)),
            None => (!snapshot.steps.is_empty()).then(|| plain::step_line(snapshot)),
        };
        if let Some(line) = line.filter(|line| self.prints_steps && *line != self.last_line) {
            self.last_line.clone_from(&line);
            self.print(line);
        }
        let paused = snapshot.state == State::Paused;
        if !std::mem::replace(&mut self.paused, paused) && paused {
            self.print("paused".into());
        }
        for finding in snapshot.findings.iter().filter(|finding| !finding.past) {
            if self.findings.insert(key(finding)) {
                let mut lines = verdict::in_full(finding);
                lines[0].insert_str(0, &format!("finding ({}): ", finding.kind));
                lines.into_iter().for_each(|line| self.print(line));
            }
        }
        // Other findings are printed once, but every stall is printed, and so is its end.
        let is_stall = |kind: &String| kind == "stall";
        if !snapshot.findings.iter().any(Finding::is_standstill)
            && self.findings.extract_if(|(kind, ..)| is_stall(kind)).count() > 0
        {
            self.print("the stall is over".into());
        }
    }

    fn print(&mut self, line: String) {
        if self.lost > 0 && self.lines.is_empty() {
            let lost = std::mem::take(&mut self.lost);
            self.print(format!("{lost} lines were left out: the output was not read in time"));
        }
        self.lost += u64::from(self.lines.try_send(line).is_err());
        if let Some(line) = self.opening_line.take() {
            self.print(line);
        }
    }
}

fn key(finding: &Finding) -> (String, Option<String>, Option<u32>) {
    (finding.kind.clone(), finding.module.clone(), finding.rank)
}

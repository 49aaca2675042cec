//! Where every event of a live run ends up: the profile, and the files in the run's folder.

use std::mem::replace;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::config::ModuleTable;
use crate::diagnose::FindingAges;
use crate::fs::write_atomically;
use crate::profile::{Profile, Snapshot};
use crate::protocol::{Event, Fact, Finding, Record};
use crate::store::recording::{LIMITS, Recorder};
use crate::{diagnose, export};

const COMPARE_EVERY_NS: u64 = 5_000_000_000;

#[derive(Default)]
pub struct Journal {
    pub profile: Profile,
    recorder: Option<Recorder>,
    /// The module table that the config asks for, until it is due.
    table: Option<ModuleTable>,
    /// Counts the changes so far, so that the console can tell when there is news.
    pub version: u64,
    snapshot: Option<Arc<Snapshot>>,
    /// The ranks that were late at the last tick.
    pub late_ranks: Vec<Option<u32>>,
    finding_ages: FindingAges,
    /// When the findings were last compared with the ones before, and whether a rank was late then.
    compared_ns: u64,
    was_stalled: bool,
}

impl Journal {
    pub fn new(dir: &Path) -> Self {
        Self { recorder: Some(Recorder::start(dir, LIMITS)), ..Self::default() }
    }

    /// Returns the events that follow from this one: lines for the log, and past findings.
    pub fn add(&mut self, record: &Record) -> Vec<Event> {
        self.profile.apply(record);
        let changed = match record.event {
            Event::Activity(_) => false,
            Event::Positions(_) => self.profile.health.standstill().is_empty(),
            Event::Tick => {
                let before = replace(&mut self.late_ranks, diagnose::late_ranks(&self.profile));
                !(before.is_empty() && self.late_ranks.is_empty())
            }
            _ => true,
        };
        if changed {
            (self.version, self.snapshot) = (self.version + 1, None);
        }
        let recorder = self.recorder.as_mut();
        let mut lines = Vec::from_iter(recorder.and_then(|r| r.record(record, &self.profile)));
        if let (Event::Run(run), None) = (&record.event, record.rank)
            && let Some(config) = &run.config
        {
            self.table = ModuleTable::deserialize(&config["profile"]["table"]).ok();
        }
        if let Some(table) = self.table.take_if(|table| self.profile.step >= table.step) {
            lines.extend(self.deliver(table).lines().map(String::from));
        }
        let past = self.past_findings(record).into_iter().map(|it| Event::Past(it.into()));
        lines.into_iter().map(Event::Log).chain(past).collect()
    }

    /// Compares the findings with the last ones now and then, and at once when a stall may change.
    fn past_findings(&mut self, record: &Record) -> Vec<Finding> {
        let is_stalled = !self.late_ranks.is_empty();
        let is_due = match record.event {
            Event::Tick if is_stalled || self.was_stalled => true,
            Event::Tick => record.at_ns.abs_diff(self.compared_ns) >= COMPARE_EVERY_NS,
            Event::Fact(Fact::Standstill(_)) => true,
            _ => false,
        };
        if !is_due {
            return Vec::new();
        }
        (self.compared_ns, self.was_stalled) = (record.at_ns, is_stalled);
        self.finding_ages.update(&diagnose::findings(&self.profile), record.at_ns)
    }

    /// Returns the table itself, or where it went.
    fn deliver(&mut self, table: ModuleTable) -> String {
        let text = export::module_table(&self.snapshot(), table.depth.map(|depth| depth as usize));
        let Some(path) = table.file else { return text };
        match write_atomically(&path, |file| file.write_all(text.as_bytes())) {
            Ok(()) => format!("wrote the module table to {}", path.display()),
            Err(failure) => format!("{failure}\n{text}"),
        }
    }

    pub fn snapshot(&mut self) -> Arc<Snapshot> {
        self.snapshot.get_or_insert_with(|| Arc::new(diagnose::snapshot(&self.profile))).clone()
    }

    /// Closes the files after the last event. Returns a warning if the recording is incomplete.
    pub fn finish(&mut self) -> Option<String> {
        self.recorder.take()?.finish(&self.profile)
    }
}

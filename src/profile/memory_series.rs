//! A rank's readings of memory: the latest in full, and the whole run thinned.

use std::collections::VecDeque;

use super::series::push_bounded;
use crate::protocol::MemoryReading;

const KEPT: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct MemorySeries {
    pub recent: VecDeque<MemoryReading>,
    /// Readings at about even distances in steps.
    pub whole_run: Vec<MemoryReading>,
    pub peak_resident: Option<u64>,
}

impl MemorySeries {
    pub fn push(&mut self, reading: MemoryReading) {
        self.peak_resident = self.peak_resident.max(reading.resident);
        push_bounded(&mut self.recent, reading, KEPT);
        if self.whole_run.len() >= KEPT {
            self.whole_run = self.whole_run.iter().step_by(2).copied().collect();
        }
        let is_due =
            self.whole_run.first().zip(self.whole_run.last()).is_none_or(|(first, last)| {
                let gap = last.step.saturating_sub(first.step) / self.whole_run.len() as u64;
                reading.step.saturating_sub(last.step) > gap
            });
        self.whole_run.extend(is_due.then_some(reading));
    }

    /// The whole run, with the recent readings in full.
    pub fn all(&self) -> impl Iterator<Item = &MemoryReading> {
        let first_recent = self.recent.front().map_or(0, |reading| reading.step);
        self.whole_run.iter().take_while(move |it| it.step < first_recent).chain(&self.recent)
    }
}

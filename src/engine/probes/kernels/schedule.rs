//! Which steps the profiler watches. It slows a step, so it must be rare in time and in steps.

use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(10);
const FEWEST_STEPS_BETWEEN: u64 = 20;
/// The first profile includes the profiler's own warm-up, so a second follows this many steps later.
const STEPS_TO_SECOND: u64 = 2;

#[derive(Default)]
pub struct Schedule {
    taken: u64,
    steps_since: u64,
    last: Option<Instant>,
    /// The profiler does not work here, so it is not tried again until the hooks change.
    pub has_failed: bool,
}

impl Schedule {
    /// Whether to profile the step that begins now. A busy step is slowed by another probe.
    pub fn is_due(&mut self, is_busy: bool) -> bool {
        self.steps_since += 1;
        let is_late = self.last.is_none_or(|last| last.elapsed() >= PERIOD);
        let is_due = match self.taken {
            0 => true,
            _ if is_busy => false,
            1 => self.steps_since >= STEPS_TO_SECOND,
            _ => self.steps_since >= FEWEST_STEPS_BETWEEN && is_late,
        };
        if is_due {
            (self.taken, self.steps_since, self.last) = (self.taken + 1, 0, Some(Instant::now()));
        }
        is_due
    }
}

//! The small update that a screen gets between snapshots, and the changes that need a full one.

use serde::{Deserialize, Serialize};

use super::{Profile, Snapshot};
use crate::protocol::{Finding, Real, State, Step};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub step: u64,
    /// The losses of the steps that a snapshot would hold.
    pub losses: Vec<Real>,
}

impl Pulse {
    fn new<'a>(step: u64, steps: impl IntoIterator<Item = &'a Step>) -> Self {
        Self { step, losses: steps.into_iter().filter_map(|step| step.loss).collect() }
    }
}

/// The parts of a run's state that a screen must show at once, however large the model.
#[derive(Default)]
pub struct Situation {
    state: State,
    setup: u64,
    steps_in_setup: u64,
    findings: Vec<Finding>,
}

impl Situation {
    /// Whether a snapshot from the time of `earlier` would now mislead, rather than only lag.
    /// Means change fast while they rest on few steps.
    pub fn outdates(&self, earlier: &Self) -> bool {
        (self.state, self.setup) != (earlier.state, earlier.setup)
            || self
                .findings
                .iter()
                .map(Finding::subject)
                .ne(earlier.findings.iter().map(Finding::subject))
            || self.steps_in_setup.div_ceil(2) > earlier.steps_in_setup
    }
}

impl Profile {
    pub fn pulse(&self) -> Pulse {
        Pulse::new(self.step, self.steps())
    }

    pub fn situation(&self, findings: Vec<Finding>) -> Situation {
        Situation {
            state: self.state(),
            setup: self.setup_since,
            steps_in_setup: self.step.saturating_sub(self.setup_since),
            findings,
        }
    }
}

impl Snapshot {
    pub fn pulse(&self) -> Pulse {
        Pulse::new(self.step, &self.steps)
    }
}

#[cfg(test)]
mod tests {
    use crate::profile::synthetic::Job;
    use crate::protocol::{Event, Fact, State, Status};

    #[test]
    fn a_change_outdates_a_snapshot_and_one_more_step_of_many_does_not() {
        let mut job = Job::new(1, 1);
        job.train(20, |_, _| {});
        let mut outdated_by = |change: &dyn Fn(&mut Job)| {
            let before = job.profile.situation(job.profile.findings());
            change(&mut job);
            job.profile.situation(job.profile.findings()).outdates(&before)
        };
        let step = |job: &mut Job| job.train(1, |_, _| {});
        let saved = |error| Event::Fact(Fact::Checkpoint { step: 20, error });
        let paused = Status { state: State::Paused, ..Status::default() };

        assert!(!outdated_by(&step));
        assert!(outdated_by(&|job| job.send(0, saved(Some("no room".into())))));
        assert!(outdated_by(&|job| job.send(0, saved(None))));
        assert!(outdated_by(&|job| job.attach(&["memory"])));
        assert!(outdated_by(&step), "the new hook's first figures");
        assert!(!outdated_by(&step));
        assert!(outdated_by(&|job| job.send(0, Event::Status(paused.clone()))));
    }
}

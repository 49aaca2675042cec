//! Which steps are reported in full, and the reports themselves.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Trainer;
use crate::engine::ffi::memory;
use crate::engine::probes::Depth;
use crate::protocol::{Bytes, Event, Report, Sample, State, Status, Step};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// A census slows its step, so it must be rare both in time and in steps.
const CENSUS_PERIOD: Duration = Duration::from_secs(5);
const CENSUS_STEPS: u64 = 50;
/// The steps that wait for a supervisor that has stopped reading.
const MOST_UNSENT_STEPS: usize = 10_000;

pub struct Sampling {
    /// Not yet reported.
    pub steps: VecDeque<Step>,
    next: Depth,
    last_sample: Instant,
    last_census: Instant,
    steps_since_census: u64,
    step_began: Instant,
    /// This rank's, in the step before.
    flops: u64,
    dropped: u64,
    censuses: u64,
    /// How far the last sampled step rose above what is held between steps.
    pub working_bytes: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            steps: VecDeque::new(),
            next: Depth { sampled: true, census: true, every_module: false },
            last_sample: now,
            last_census: now,
            steps_since_census: 0,
            step_began: now,
            flops: 0,
            dropped: 0,
            censuses: 0,
            working_bytes: 0,
        }
    }
}

impl Sampling {
    /// That of the step that begins now.
    pub fn depth(&mut self, is_last: bool, tracing: bool) -> Depth {
        let census = self.next.census && !tracing;
        self.step_began = Instant::now();
        self.steps_since_census += 1;
        if census {
            (self.last_census, self.steps_since_census) = (self.step_began, 0);
            self.censuses += 1;
        }
        Depth {
            sampled: self.next.sampled || census || is_last || tracing,
            census,
            every_module: tracing,
        }
    }

    /// Whether the next step should be sampled, and have a census. Rank 0's wishes count.
    pub fn wishes(&self, sampled: bool) -> (bool, bool) {
        let waited = if sampled { Duration::ZERO } else { self.last_sample.elapsed() };
        let census =
            self.last_census.elapsed() > CENSUS_PERIOD && self.steps_since_census >= CENSUS_STEPS;
        // The first step's times are those of warming up.
        let warm_repeat = self.censuses == 1 && self.steps_since_census > 0;
        (waited + self.step_began.elapsed() >= SAMPLE_PERIOD, census || warm_repeat)
    }

    pub fn flops_changed(&mut self, flops: u64) -> bool {
        std::mem::replace(&mut self.flops, flops) != flops
    }

    pub fn plan_next(&mut self, sampled: bool, census: bool) {
        let postponed = self.next.census && self.steps_since_census > 0;
        self.next = Depth { sampled, census: census || postponed, every_module: false };
    }

    /// After a change, the very next step shows its effect.
    pub fn look_closely(&mut self) {
        self.plan_next(true, true);
    }
}

impl Trainer<'_> {
    pub(super) fn report_sample(
        &mut self,
        step: u64,
        depth: Depth,
        activations: u64,
        gradient_scale: f64,
    ) -> Result<()> {
        self.sampling.last_sample = Instant::now();
        let bytes = Bytes { activations: Some(activations), ..self.zero.held_bytes() };
        let mut recorder = self.probes.recorder();
        let sample = recorder.sample(
            step,
            bytes,
            gradient_scale,
            self.zero.module_norms(&self.blueprint),
        )?;
        let held: u64 = [bytes.params, bytes.grads, bytes.optimizer].into_iter().flatten().sum();
        // The first step makes its moments only after its activations are gone.
        self.sampling.working_bytes =
            sample.bytes.peak.unwrap_or(0).saturating_sub(held).max(activations);
        let details = recorder.details();
        if depth.every_module {
            self.reporter.send(Event::Trace(recorder.trace(step)));
        }
        drop(recorder);
        if !details.is_empty() && !self.reporter.is_behind() {
            self.reporter.send(Event::Details(details));
        }
        if self.reporter.is_behind() && step < self.config.train.steps && !self.orders.any_due() {
            self.sampling.dropped += 1;
            let excess = self.sampling.steps.len().saturating_sub(MOST_UNSENT_STEPS);
            self.sampling.steps.drain(..excess);
        } else {
            self.flush_steps(Some(sample));
        }
        if depth.sampled {
            memory::trim();
        }
        Ok(())
    }

    pub(super) fn flush_steps(&mut self, sample: Option<Sample>) {
        if !self.sampling.steps.is_empty() {
            let steps = self.sampling.steps.drain(..).collect();
            self.reporter.send(Event::Report(Box::new(Report {
                steps,
                sample,
                dropped: self.sampling.dropped,
            })));
        }
    }

    pub(super) fn announce(&self, state: State) {
        self.reporter.send(Event::Status(Status {
            state,
            unsharded: self.zero.level == 3 && !self.zero.sharded,
            resumed_from: self.resumed_from,
            plan_hash: Some(format!("{:016x}", self.zero.plan.digest())),
            bytes: Some(self.zero.held_bytes()),
        }));
    }

    pub(super) fn hooks_changed(&mut self) -> Result<()> {
        self.sampling.look_closely();
        let mut recorder = self.probes.recorder();
        self.reporter.send(Event::Hooks(recorder.hooks.inventory(&self.blueprint)));
        recorder.arm()
    }
}

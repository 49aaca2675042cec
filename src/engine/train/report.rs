//! Which steps are reported in full, and the reports themselves.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Trainer;
use crate::engine::ffi::memory;
use crate::engine::parallel::zero::StepNorms;
use crate::engine::probes::{Depth, FinishedStep};
use crate::protocol::{Bytes, Event, ModuleDetail, Report, Sample, State, Status, Step};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// Recording shapes and operations slows a step, so it must be rare both in time and in steps.
const OP_DETAILS_PERIOD: Duration = Duration::from_secs(5);
const OP_DETAILS_STEPS: u64 = 50;
/// The most steps that are kept for a supervisor that has stopped reading.
const MOST_UNSENT_STEPS: usize = 10_000;

pub struct Sampling {
    /// The last step, until the GPU is known to have finished it.
    unsettled: Option<Unsettled>,
    /// The steps that have not been reported yet.
    steps: VecDeque<Step>,
    next: Depth,
    last_sample: Instant,
    last_op_details: Instant,
    steps_since_op_details: u64,
    step_began: Instant,
    /// This rank's FLOPs in the previous step.
    flops: u64,
    dropped: u64,
    op_details_taken: u64,
    /// How far the last sampled step's peak memory rose above what is held between steps.
    pub working_bytes: u64,
}

/// A step whose work is all queued. Its times are still to be read.
pub struct Unsettled {
    pub step: Step,
    pub recorded: FinishedStep,
    /// The parts of the sample, present only for a step that is reported in full.
    pub sample: Option<SampleParts>,
}

/// What a sample needs besides the recording, taken before the next step changes it.
pub struct SampleParts {
    depth: Depth,
    bytes: Bytes,
    gradient_scale: f64,
    norms: StepNorms,
    details: Vec<ModuleDetail>,
}

impl Default for Sampling {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            unsettled: None,
            steps: VecDeque::new(),
            next: Depth { sampled: true, op_details: true, every_module: false },
            last_sample: now,
            last_op_details: now,
            steps_since_op_details: 0,
            step_began: now,
            flops: 0,
            dropped: 0,
            op_details_taken: 0,
            working_bytes: 0,
        }
    }
}

impl Sampling {
    /// Decides how closely to watch the step that begins now.
    pub fn depth(&mut self, is_last: bool, tracing: bool) -> Depth {
        let op_details = self.next.op_details && !tracing;
        self.step_began = Instant::now();
        self.steps_since_op_details += 1;
        if op_details {
            (self.last_op_details, self.steps_since_op_details) = (self.step_began, 0);
            self.op_details_taken += 1;
        }
        Depth {
            sampled: self.next.sampled || op_details || is_last || tracing,
            op_details,
            every_module: tracing,
        }
    }

    /// Whether to sample the next step, and to record its operations. Only rank 0's answer counts.
    pub fn next_sampling(&self, sampled: bool) -> (bool, bool) {
        let waited = if sampled { Duration::ZERO } else { self.last_sample.elapsed() };
        let op_details = self.last_op_details.elapsed() > OP_DETAILS_PERIOD
            && self.steps_since_op_details >= OP_DETAILS_STEPS;
        // Record operations again in the second step, since the first step's times include warm-up.
        let warm_repeat = self.op_details_taken == 1 && self.steps_since_op_details > 0;
        (waited + self.step_began.elapsed() >= SAMPLE_PERIOD, op_details || warm_repeat)
    }

    pub fn flops_changed(&mut self, flops: u64) -> bool {
        std::mem::replace(&mut self.flops, flops) != flops
    }

    pub fn plan_next(&mut self, sampled: bool, op_details: bool) {
        let postponed = self.next.op_details && self.steps_since_op_details > 0;
        self.next = Depth { sampled, op_details: op_details || postponed, every_module: false };
    }

    /// Samples the next step in full, so that the effect of a change shows at once.
    pub fn sample_next_step(&mut self) {
        self.plan_next(true, true);
    }
}

impl Trainer<'_> {
    pub(super) fn begin_sample(
        &mut self,
        depth: Depth,
        activations: u64,
        gradient_scale: f64,
    ) -> SampleParts {
        self.sampling.last_sample = Instant::now();
        SampleParts {
            depth,
            bytes: Bytes { activations: Some(activations), ..self.zero.held_bytes() },
            gradient_scale,
            norms: self.zero.take_norms(),
            details: self.probes.recorder().details(),
        }
    }

    /// On a GPU a step is reported one step late, so that reading its times costs no wait: the step
    /// that has just ended has waited for the one before it.
    pub(super) fn report(&mut self, ended: Unsettled) -> Result<()> {
        let settled = match self.hardware.gpu() {
            Some(_) => self.sampling.unsettled.replace(ended),
            None => Some(ended),
        };
        settled.map_or(Ok(()), |step| self.settle(step))
    }

    /// Reports the last step now, for a pause, a save or the end.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let Some(last) = self.sampling.unsettled.take() else { return Ok(()) };
        self.wait_for_gpu()?;
        self.settle(last)
    }

    fn settle(&mut self, Unsettled { step, mut recorded, sample }: Unsettled) -> Result<()> {
        let (time_ns, phases) = recorded.settle(sample.is_some())?;
        let number = step.step;
        self.sampling.steps.push_back(Step { time_ns, phases, ..step });
        if let Some(parts) = sample {
            self.report_sample(number, &mut recorded, parts);
        }
        self.probes.recorder().recycle(recorded);
        Ok(())
    }

    fn report_sample(&mut self, step: u64, recorded: &mut FinishedStep, parts: SampleParts) {
        let SampleParts { depth, bytes, gradient_scale, norms, details } = parts;
        let norms = self.zero.module_norms(norms, &self.partition);
        let mut recorder = self.probes.recorder();
        let sample = recorder.sample(step, recorded, bytes, gradient_scale, norms);
        let held: u64 = [bytes.params, bytes.grads, bytes.optimizer].into_iter().flatten().sum();
        // The first step's moments come after its activations are freed, so the latter are a floor.
        self.sampling.working_bytes =
            sample.bytes.peak.unwrap_or(0).saturating_sub(held).max(bytes.activations.unwrap_or(0));
        if depth.every_module {
            self.reporter.send(Event::Trace(recorder.trace(step, recorded)));
        }
        drop(recorder);
        if !details.is_empty() && !self.reporter.is_behind() {
            self.reporter.send(Event::Details(details));
        }
        if self.reporter.is_behind() && step < self.config.train.steps && !self.commands.any_due() {
            self.sampling.dropped += 1;
            let excess = self.sampling.steps.len().saturating_sub(MOST_UNSENT_STEPS);
            self.sampling.steps.drain(..excess);
        } else {
            self.flush_steps(Some(sample));
        }
        if depth.sampled {
            memory::trim();
        }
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

    pub(super) fn send_status(&self, state: State) {
        self.reporter.send(Event::Status(Status {
            state,
            unsharded: self.zero.level == 3 && !self.zero.sharded,
            resumed_from: self.resumed_from,
            plan_hash: Some(format!("{:016x}", self.zero.plan.digest())),
            bytes: Some(self.zero.held_bytes()),
        }));
    }

    pub(super) fn hooks_changed(&mut self) -> Result<()> {
        self.sampling.sample_next_step();
        let mut recorder = self.probes.recorder();
        self.reporter.send(Event::Hooks(recorder.hooks.inventory(&self.partition)));
        recorder.arm()
    }
}

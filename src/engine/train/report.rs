//! A rank's reports to the supervisor: its steps, its state and its hooks.

use std::time::Instant;

use anyhow::Result;

use super::Trainer;
use super::sampling::{SampleParts, Unsettled};
use crate::engine::ffi::memory;
use crate::engine::probes::{Depth, FinishedStep};
use crate::protocol::{Bytes, Event, Report, Sample, State, Status, Step};

/// The most steps that are kept for a supervisor that has stopped reading.
const MOST_UNSENT_STEPS: usize = 10_000;

impl Trainer<'_> {
    pub(super) fn begin_sample(
        &mut self,
        depth: Depth,
        activations: u64,
        gradient_scale: f64,
    ) -> SampleParts {
        self.sampling.last_sample = Some(Instant::now());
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
        let settled = match self.hardware.gpu {
            Some(_) => self.sampling.unsettled.replace(ended),
            None => {
                self.report_kernels();
                Some(ended)
            }
        };
        settled.map_or(Ok(()), |step| self.settle(step))
    }

    /// Reports the last step now, for a pause, a save or the end.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let last = self.sampling.unsettled.take();
        if last.is_some() {
            self.wait_for_gpu()?;
        }
        self.report_kernels();
        last.map_or(Ok(()), |step| self.settle(step))
    }

    /// Ends any profiling. The GPU must have finished every step that has ended.
    pub(super) fn report_kernels(&self) {
        let events = self.probes.recorder().stop_profiling();
        events.into_iter().for_each(|event| self.reporter.send(event));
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
            let report = Report { steps, sample, dropped: self.sampling.dropped };
            self.reporter.send(Event::Report(Box::new(report)));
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
        // Sample the next step in full, so that the effect of the change shows at once.
        self.sampling.plan_next(true, true);
        let mut recorder = self.probes.recorder();
        self.reporter.send(Event::Hooks(recorder.hooks.inventory(&self.partition)));
        recorder.arm()
    }
}

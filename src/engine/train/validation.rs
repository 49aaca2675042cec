//! The loss on held-out data, and the checkpoint at which it is lowest.

use std::sync::atomic::Ordering;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Trainer;
use crate::engine::checkpoint::folders::Retention;
use crate::engine::checkpoint::manifest::Best;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::{Batch, Mode, Pass};
use crate::protocol::{Event, Real, Scalar, State, VALIDATION_LOSS};

/// How many micro-batches a replica takes between two looks for a `stop`.
const ROUNDS_PER_LOOK: u64 = 4;

impl Trainer<'_> {
    pub(super) fn validate_if_due(&mut self) -> Result<()> {
        let (config, step) = (self.config, self.counters.step);
        let corpus = self.launch.prepared.inputs.as_ref().and_then(|it| it.validation.as_ref());
        let Some((table, corpus)) = config.validation.as_ref().zip(corpus) else { return Ok(()) };
        if self.aborted || !(step.is_multiple_of(table.every) || step == config.train.steps) {
            return Ok(());
        }
        self.catch_up()?;
        self.flush_steps(None);
        self.send_status(State::Validating);
        let Some(loss) = self.held_out_loss(corpus.samples.unwrap_or(0))? else { return Ok(()) };
        let is_best = loss.is_finite() && self.best.is_none_or(|best| loss < best.loss);
        let note = if is_best { ", the lowest so far" } else { "" };
        self.send_once(Event::Scalars(vec![Scalar {
            name: VALIDATION_LOSS.into(),
            step,
            value: Real(loss),
        }]));
        self.send_once(Event::Log(format!("validation loss {loss:.4} after step {step}{note}")));
        if is_best {
            self.best = Some(Best { step, loss, data: corpus.fingerprint() });
        }
        if is_best && config.train.save {
            return self.save_between_steps(Retention::Best);
        }
        self.send_status(State::Training);
        self.probes.recorder().restart_clock();
        Ok(())
    }

    /// The mean over all labels, or `None` if the run is to end: it has failed or been stopped.
    fn held_out_loss(&mut self, samples: u64) -> Result<Option<f64>> {
        let _no_grad = tch::no_grad_guard();
        let (layer_ops, size) = (self.forward_schedule(), u64::from(self.config.train.micro_batch));
        let (replica, replicas) = (u64::from(self.grid.replica), u64::from(self.grid.replicas));
        let (mut sum, mut labels, mut failure) = (None::<Tensor>, 0, None);
        // Every replica takes part in every round, with no samples if they have run out.
        for round in 0..samples.div_ceil(size * replicas) {
            if round % ROUNDS_PER_LOOK == 0 && self.is_asked_to_stop()? {
                self.commands.due = self.agree_on_commands()?;
                return Ok(None);
            }
            let start = (round * replicas + replica) * size;
            let loader = self.held_out.as_mut().filter(|_| start < samples && failure.is_none());
            let load = || {
                loader.map_or(Ok(Batch::default()), |it| it.load(start..samples.min(start + size)))
            };
            let (inputs, batch) = match caught(load) {
                Ok(mut batch) => (Ok(std::mem::take(&mut batch.inputs)), batch),
                Err(error) => (Err(error), Batch::default()),
            };
            let pass =
                Pass { mode: Mode::Validating, labels: &batch.labels, lengths: &batch.lengths };
            match self.forward_only(&layer_ops, round as u32, inputs, pass)? {
                Ok(outputs) => {
                    if let (Some(loss), Some(own)) = (outputs.first(), batch.labels.first()) {
                        sum = Some(
                            sum.iter().fold(loss.to_kind(Kind::Double), |loss, sum| loss + sum),
                        );
                        labels += own.numel();
                    }
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        let own = [
            sum.map_or(0.0, |sum| sum.double_value(&[])),
            labels as f64,
            f64::from(failure.is_some()),
        ];
        let all = self.groups.world.sum(&own)?;
        self.aborted = all[2] > 0.0;
        self.commands.due = self.agree_on_commands()?;
        failure.into_iter().for_each(|error| self.abort(error.context("validation failed")));
        Ok((!self.aborted).then(|| all[0] / all[1]))
    }

    fn is_asked_to_stop(&self) -> Result<bool> {
        let asked = self.grid.rank() == 0 && self.reporter.has_stop.load(Ordering::Acquire);
        Ok(self.groups.world.sum(&[f64::from(asked)])?[0] > 0.0)
    }

    fn agree_on_commands(&self) -> Result<u64> {
        Ok(self.groups.world.sum(&[self.commands_seen() as f64])?[0] as u64)
    }

    /// A resumed run may have a new folder, and never find a lower loss.
    pub(super) fn link_earlier_best(&self) {
        let keeps_best = self.best.is_some() && self.config.train.save && self.grid.rank() == 0;
        if let Some(resumed) = self.launch.prepared.checkpoint.as_ref().filter(|_| keeps_best) {
            // This fails if the folder is the same, or if the earlier checkpoint is gone.
            _ = self.saving.destination.inherit_best(resumed);
        }
    }

    pub(super) fn log_best(&self) {
        let Some(Best { step, loss, .. }) = self.best else { return };
        let link = self.saving.destination.best();
        let place = match link.canonicalize().is_ok_and(|it| it.ends_with(format!("step-{step}"))) {
            true => format!(": {}", link.display()),
            false => String::new(),
        };
        self.send_once(Event::Log(format!(
            "the lowest validation loss was {loss:.4}, after step {step}{place}"
        )));
    }
}

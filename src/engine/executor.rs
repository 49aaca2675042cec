//! Runs a stage's itinerary: every forward and backward pass of one step.
//!
//! Backward runs layer by layer, from inputs that were detached. So ZeRO and the pipeline act
//! between layers, in an order that all ranks know beforehand, and never from inside autograd.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use tch::{Device, Kind, Tensor};

use super::blueprint::Blueprint;
use super::comm::{Direction, Groups, Label, Link, Seat};
use super::ffi::{autograd, memory};
use super::hooks::Kind as Hook;
use super::itinerary::{Itinerary, Visit};
use super::nn::{Batch, Data, Run};
use super::probes::Probes;
use super::reporter::Wait;
use super::zero::Zero;
use crate::config::Config;
use crate::failure::Failure;
use crate::plan::schedule::Instruction;
use crate::protocol::Phase;

/// What backward needs of a layer's forward.
struct Saved {
    inputs: Vec<Tensor>,
    /// `None` if they are to be recomputed.
    outputs: Option<Vec<Tensor>>,
}

/// The passes of one step on one rank.
pub struct Executor<'a> {
    pub blueprint: &'a Blueprint,
    pub config: &'a Config,
    pub seat: Seat,
    pub options: (Kind, Device),
    pub groups: &'a Groups,
    pub zero: &'a mut Zero,
    pub data: &'a mut Data,
    pub probes: &'a Probes,
    pub step: u64,
    /// That of the step's first sample.
    pub position: u64,
    pub first_backward_layer: usize,
    /// Backward starts from the summed loss times this.
    pub loss_scale: f64,
}

#[derive(Default)]
pub struct Totals {
    /// For each micro-batch, on the last stage: its summed loss and the number of terms.
    pub losses: Vec<Tensor>,
    /// The most bytes that micro-batches in flight held at once.
    pub activations: u64,
}

impl Executor<'_> {
    pub fn run(mut self, itinerary: &Itinerary) -> Result<Totals> {
        self.zero.drop_gradients();
        let mut totals = Totals::default();
        let mut in_flight = HashMap::new();
        for (instruction, visits) in itinerary {
            match *instruction {
                Instruction::Forward(micro) => {
                    let (saved, bytes) = self.forward(micro, visits, &mut totals)?;
                    if !saved.is_empty() {
                        in_flight.insert(micro, (saved, bytes));
                    }
                    totals.activations =
                        totals.activations.max(in_flight.values().map(|held| held.1).sum());
                }
                Instruction::Backward(micro) => {
                    let (saved, _) =
                        in_flight.remove(&micro).context("backward came before forward")?;
                    self.backward(micro, visits, saved)?;
                }
            }
        }
        self.probes.phase(Phase::Other, None);
        self.zero.finish_gradients()?;
        for link in [&self.groups.previous, &self.groups.next].into_iter().flatten() {
            self.probes.wait(Wait::Send, Phase::Idle, None, || link.flush())?;
        }
        Ok(totals)
    }

    fn forward(
        &mut self,
        micro: u32,
        visits: &[Visit],
        totals: &mut Totals,
    ) -> Result<(Vec<Saved>, u64)> {
        let (previous, next) = (&self.groups.previous, &self.groups.next);
        self.probes.phase(Phase::Data, Some(micro));
        let mut bytes = -memory::net_on_thread();
        let Batch { inputs: mut tensors, labels } = match (previous, next) {
            (Some(_), Some(_)) => Batch::new(Vec::new(), Vec::new()),
            _ => self.batch(micro)?,
        };
        match previous {
            Some(link) => {
                tensors = self
                    .receive(link, &visits[0], micro, Direction::Forward)?
                    .into_iter()
                    .flatten()
                    .collect()
            }
            None => self.probes.recorder().inspect(None, &tensors),
        }
        bytes += memory::net_on_thread();

        self.probes.phase(Phase::Forward, Some(micro));
        self.probes.recorder().begin_forward();
        let mut saved = Vec::new();
        for visit in visits {
            self.zero.before(visit)?;
            bytes -= memory::net_on_thread();
            let inputs = tensors;
            let mut outputs = self.run_layer(visit, &inputs, Phase::Forward, micro);
            if visit.layer + 1 == self.blueprint.layers.len() {
                outputs = vec![self.loss(&outputs, &labels, totals)?];
            }
            let as_input = |output: &Tensor| {
                let values = output.detach();
                let values =
                    if self.zero.would_free(visit, output) { values.copy() } else { values };
                values.set_requires_grad(output.requires_grad())
            };
            tensors = outputs.iter().map(as_input).collect();
            let recomputed =
                self.config.model.recompute && self.blueprint.layers[visit.layer].is_block;
            let kept = Saved { inputs, outputs: Some(outputs).filter(|_| !recomputed) };
            saved.extend(Some(kept).filter(|_| visit.layer >= self.first_backward_layer));
            bytes += memory::net_on_thread();
            self.zero.after(visit)?;
        }
        self.probes.recorder().end_forward();
        if let (Some(link), Some(last)) = (next, visits.last()) {
            let slots: Vec<_> = tensors.into_iter().map(Some).collect();
            self.send(link, last, micro, Direction::Forward, &slots)?;
        }
        Ok((saved, bytes.max(0) as u64))
    }

    fn backward(&mut self, micro: u32, visits: &[Visit], saved: Vec<Saved>) -> Result<()> {
        self.probes.phase(Phase::Backward, Some(micro));
        let mut gradients = match &self.groups.next {
            Some(link) => self.receive(link, &visits[0], micro, Direction::Backward)?,
            None => {
                let losses =
                    saved.last().and_then(|last| last.outputs.as_ref()).into_iter().flatten();
                losses.map(|loss| Some(loss.full_like(self.loss_scale))).collect()
            }
        };
        for (visit, Saved { inputs, outputs }) in visits.iter().zip(saved.into_iter().rev()) {
            self.zero.before(visit)?;
            let outputs =
                outputs.unwrap_or_else(|| self.run_layer(visit, &inputs, Phase::Recompute, micro));
            self.probes.recorder().enter_layer(
                &self.blueprint.layers[visit.layer],
                Phase::Backward,
                micro,
            );
            self.probes.recorder().watch_backward(&outputs)?;
            let pairs = outputs.iter().zip(&gradients).filter(|(output, _)| output.requires_grad());
            let roots: Vec<_> =
                pairs.filter_map(|(output, gradient)| Some((output, gradient.as_ref()?))).collect();
            if !roots.is_empty() {
                autograd::backward(&roots)?;
            }
            gradients = inputs.iter().map(autograd::take_gradient).collect();
            drop((inputs, outputs));
            self.probes.recorder().leave_layer();
            self.zero.collect(visit);
            self.zero.after(visit)?;
        }
        match (&self.groups.previous, visits.last()) {
            (Some(link), Some(last)) if last.layer > self.first_backward_layer => {
                self.send(link, last, micro, Direction::Backward, &gradients)
            }
            _ => Ok(()),
        }
    }

    fn run_layer(&self, visit: &Visit, inputs: &[Tensor], phase: Phase, micro: u32) -> Vec<Tensor> {
        // Dropout then follows from the samples and the layer: neither the layout, nor a resume,
        // nor running the layer again changes it.
        let key = [self.config.train.seed, self.samples(micro).start, visit.layer as u64];
        tch::manual_seed(
            xxhash_rust::xxh3::xxh3_64(key.map(u64::to_le_bytes).as_flattened()) as i64
        );
        let layer = &self.blueprint.layers[visit.layer];
        self.probes.recorder().enter_layer(layer, phase, micro);
        let run = Run {
            tree: &self.blueprint.tree,
            weights: self.zero,
            watcher: Some(self.probes),
            cache: None,
        };
        let outputs = layer.run(&run, inputs);
        self.probes.recorder().inspect(Some(layer.scope), &outputs);
        self.probes.recorder().leave_layer();
        outputs
    }

    fn loss(&self, outputs: &[Tensor], labels: &[Tensor], totals: &mut Totals) -> Result<Tensor> {
        let (sum, count) = (self.blueprint.loss)(outputs, labels);
        let shapes = (sum.size(), count.size());
        ensure!(
            sum.numel() == 1 && count.numel() == 1,
            "the loss must give two scalars, not tensors of {shapes:?}"
        );
        self.probes.recorder().inspect(Some(0), std::slice::from_ref(&sum));
        let scalar = |tensor: &Tensor| {
            tensor.detach().view([0; 0]).to_device(sum.device()).to_kind(Kind::Double)
        };
        totals.losses.extend([scalar(&sum), scalar(&count)]);
        Ok(sum)
    }

    fn samples(&self, micro: u32) -> std::ops::Range<u64> {
        let size = u64::from(self.config.train.micro_batch);
        let start = self.position
            + u64::from(self.seat.replica * self.config.micro_batches() + micro) * size;
        start..start + size
    }

    fn batch(&mut self, micro: u32) -> Result<Batch> {
        let samples = self.samples(micro);
        let batch =
            (self.data)(samples.clone()).map_err(|error| match error.downcast::<Failure>() {
                Ok(failure) => anyhow!(*failure),
                Err(error) => anyhow!("the data source failed on samples {samples:?}: {error}"),
            })?;
        let (kind, device) = self.options;
        let input = |tensor: &Tensor| {
            let tensor = tensor.detach().to_device(device);
            if tensor.is_floating_point() { tensor.to_kind(kind) } else { tensor }
        };
        Ok(Batch::new(
            batch.inputs.iter().filter(|_| self.groups.previous.is_none()).map(input).collect(),
            batch.labels.iter().map(|label| label.to_device(device)).collect(),
        ))
    }

    fn send(
        &self,
        link: &Link,
        visit: &Visit,
        micro_batch: u32,
        direction: Direction,
        slots: &[Option<Tensor>],
    ) -> Result<()> {
        let (node, label) = (
            self.blueprint.layers[visit.layer].uses[0],
            Label { step: self.step, micro_batch, direction },
        );
        let send =
            || self.probes.wait(Wait::Send, Phase::Idle, Some(node), || link.send(label, slots));
        let bytes =
            self.probes.fire(node, Hook::Send, send)?.context("a boundary has no send hook")?;
        self.probes.moved(Some(node), bytes);
        Ok(())
    }

    fn receive(
        &self,
        link: &Link,
        visit: &Visit,
        micro_batch: u32,
        direction: Direction,
    ) -> Result<Vec<Option<Tensor>>> {
        let (node, label) = (
            self.blueprint.layers[visit.layer].uses[0],
            Label { step: self.step, micro_batch, direction },
        );
        let receive =
            || self.probes.wait(Wait::Receive, Phase::Idle, Some(node), || link.receive(label));
        let (slots, bytes) = self
            .probes
            .fire(node, Hook::Receive, receive)?
            .context("a boundary has no receive hook")?;
        self.probes.moved(Some(node), bytes);
        Ok(slots)
    }
}

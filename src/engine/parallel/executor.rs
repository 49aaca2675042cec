//! Runs a stage's layer schedule: every forward and backward pass of one step.
//!
//! Backward runs layer by layer, from inputs that were detached. So ZeRO and the pipeline act
//! between layers, in an order that all ranks know beforehand, and never from inside autograd.
//!
//! That order also lets a rank whose data or model fails go through the rest of the step without
//! computing. No rank is left waiting, and all can then save the weights that the step began with.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::comm::{Direction, Groups, Label, RankGrid};
use super::zero::Zero;
use crate::config::{Config, HookKind};
use crate::engine::data::{Loader, to_device};
use crate::engine::ffi::panics::caught;
use crate::engine::ffi::{autograd, memory};
use crate::engine::nn::{Batch, Mode, Pass};
use crate::engine::partition::{LayerOp, LayerSchedule, Partition};
use crate::engine::probes::{Probes, Wait};
use crate::plan::schedule::Instruction;
use crate::protocol::Phase;

/// What backward needs of a layer's forward.
pub struct Saved {
    inputs: Vec<Tensor>,
    lengths: Vec<i64>,
    /// The layer's outputs; `None` if they are to be recomputed.
    outputs: Option<Vec<Tensor>>,
}

/// The passes of one step on one rank.
pub struct Executor<'a> {
    pub partition: &'a Partition,
    pub config: &'a Config,
    pub grid: RankGrid,
    pub groups: &'a Groups,
    pub zero: &'a mut Zero,
    pub loader: &'a mut Loader,
    pub probes: &'a Probes,
    pub step: u64,
    /// The position of the step's first sample.
    pub position: u64,
    pub first_backward_layer: usize,
    /// The factor that multiplies the summed loss when backward starts.
    pub loss_scale: f64,
    /// Where a failure of the data or the model is kept while the step goes on. If this is `None`,
    /// such a failure is returned at once.
    pub failure: Option<&'a mut Option<PassFailure>>,
    /// This rank or an earlier stage has failed, so nothing more is computed.
    pub skipping: bool,
    /// By micro-batch: what its backward pass needs, and the size of that in bytes.
    pub in_flight: HashMap<u32, (Vec<Saved>, u64)>,
}

pub struct PassFailure {
    pub error: anyhow::Error,
    /// The module that was running.
    pub node: Option<usize>,
}

/// The positions of a micro-batch's samples, in the step whose first sample is at `position`.
pub fn samples(config: &Config, grid: RankGrid, position: u64, micro: u32) -> Range<u64> {
    let size = u64::from(config.train.micro_batch);
    let start = position + u64::from(grid.replica * config.micro_batches() + micro) * size;
    start..start + size
}

#[derive(Default)]
pub struct Totals {
    /// For each micro-batch, on the last stage: its summed loss and the number of terms.
    pub losses: Vec<Tensor>,
    /// The most bytes that micro-batches in flight held at once.
    pub activations: u64,
    /// On the last stage: the tokens of the packed sequences.
    pub packed_tokens: u64,
}

impl Executor<'_> {
    pub fn run(mut self, layer_schedule: &LayerSchedule) -> Result<Totals> {
        self.zero.drop_gradients();
        self.zero.reset_buffers();
        let mut totals = Totals::default();
        for (instruction, layer_ops) in layer_schedule {
            match *instruction {
                Instruction::Forward(micro) => {
                    let (saved, bytes) = self.forward(micro, layer_ops, &mut totals)?;
                    if !saved.is_empty() {
                        self.in_flight.insert(micro, (saved, bytes));
                    }
                    totals.activations =
                        totals.activations.max(self.in_flight.values().map(|held| held.1).sum());
                }
                Instruction::Backward(micro) => {
                    let (saved, _) = self.in_flight.remove(&micro).unwrap_or_default();
                    self.backward(micro, layer_ops, saved)?;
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

    /// Runs work that involves no other rank, unless the step is being skipped.
    fn attempt<T: Default>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.skipping {
            return Ok(T::default());
        }
        caught(|| work(self)).or_else(|error| {
            let Some(failure) = &mut self.failure else { return Err(error) };
            **failure = Some(PassFailure { error, node: self.probes.activity.module() });
            self.skipping = true;
            // Memory may have run out, and the collectives that remain need some.
            self.in_flight.clear();
            Ok(T::default())
        })
    }

    fn forward(
        &mut self,
        micro: u32,
        layer_ops: &[LayerOp],
        totals: &mut Totals,
    ) -> Result<(Vec<Saved>, u64)> {
        let label = Label { step: self.step, micro_batch: micro, direction: Direction::Forward };
        let (previous, next) = (&self.groups.previous, &self.groups.next);
        self.probes.phase(Phase::Data, Some(micro));
        let mut bytes = -memory::net_on_thread();
        let Batch { inputs: mut tensors, labels, lengths } =
            self.attempt(|this| this.loader.load(this.samples(micro)))?;
        let pass = Pass { mode: Mode::Training, labels: &labels, lengths: &lengths };
        match previous {
            Some(link) => {
                let slots =
                    self.transfer(HookKind::Receive, &layer_ops[0], || link.receive(label))?;
                // An empty message says that an earlier stage has failed.
                self.skipping |= slots.is_empty();
                tensors = slots.into_iter().flatten().collect();
            }
            None => self.probes.recorder().inspect(None, &tensors),
        }
        bytes += memory::net_on_thread();

        self.probes.phase(Phase::Forward, Some(micro));
        self.probes.recorder().begin_forward();
        let mut saved = Vec::new();
        for layer_op in layer_ops {
            self.zero.before(layer_op)?;
            bytes -= memory::net_on_thread();
            let inputs = tensors;
            tensors = self.attempt(|this| {
                let (kept, outputs) = this.forward_layer(layer_op, inputs, pass, micro, totals)?;
                saved.extend(Some(kept).filter(|_| layer_op.layer >= this.first_backward_layer));
                Ok(outputs)
            })?;
            if self.skipping {
                saved.clear();
            }
            bytes += memory::net_on_thread();
            self.zero.after(layer_op)?;
        }
        self.probes.recorder().end_forward();
        if let (Some(link), Some(last)) = (next, layer_ops.last()) {
            let slots: Vec<_> = tensors.into_iter().map(Some).collect();
            self.transfer(HookKind::Send, last, || Ok(((), link.send(label, &slots)?)))?;
        }
        Ok((saved, bytes.max(0) as u64))
    }

    /// Returns what backward will need, and the next layer's inputs.
    fn forward_layer(
        &self,
        layer_op: &LayerOp,
        inputs: Vec<Tensor>,
        pass: Pass,
        micro: u32,
        totals: &mut Totals,
    ) -> Result<(Saved, Vec<Tensor>)> {
        let mut outputs = self.run_layer(layer_op.layer, &inputs, pass, micro);
        if layer_op.layer + 1 == self.partition.layers.len() {
            outputs = vec![self.loss(&outputs, pass.labels, totals)?];
            totals.packed_tokens += pass.lengths.iter().sum::<i64>() as u64;
        }
        ensure!(!outputs.is_empty(), "a layer gave no output; every layer must pass a tensor on");
        let as_input = |output: &Tensor| {
            let values = output.detach();
            let values =
                if self.zero.would_free(layer_op, output) { values.copy() } else { values };
            values.set_requires_grad(output.requires_grad())
        };
        let next_inputs = outputs.iter().map(as_input).collect();
        let recomputed =
            self.config.model.recompute && self.partition.layers[layer_op.layer].is_block;
        let (lengths, outputs) = (pass.lengths.into(), Some(outputs).filter(|_| !recomputed));
        Ok((Saved { inputs, lengths, outputs }, next_inputs))
    }

    fn backward(&mut self, micro: u32, layer_ops: &[LayerOp], mut saved: Vec<Saved>) -> Result<()> {
        self.probes.phase(Phase::Backward, Some(micro));
        let label = Label { step: self.step, micro_batch: micro, direction: Direction::Backward };
        let mut gradients = match &self.groups.next {
            Some(link) => {
                self.transfer(HookKind::Receive, &layer_ops[0], || link.receive(label))?
            }
            None => {
                let losses =
                    saved.last().and_then(|last| last.outputs.as_ref()).into_iter().flatten();
                losses.map(|loss| Some(loss.full_like(self.loss_scale))).collect()
            }
        };
        for layer_op in layer_ops {
            self.zero.before(layer_op)?;
            gradients = self.attempt(|this| {
                let saved = saved.pop().context("backward came before forward")?;
                this.backward_layer(layer_op, saved, gradients, micro)
            })?;
            if self.skipping {
                saved.clear();
            }
            self.zero.after(layer_op)?;
        }
        match (&self.groups.previous, layer_ops.last()) {
            (Some(link), Some(last)) if last.layer > self.first_backward_layer => {
                self.transfer(HookKind::Send, last, || Ok(((), link.send(label, &gradients)?)))
            }
            _ => Ok(()),
        }
    }

    /// Runs one layer's backward, from the gradients of its outputs to the gradients of its inputs.
    fn backward_layer(
        &mut self,
        layer_op: &LayerOp,
        Saved { inputs, lengths, outputs }: Saved,
        gradients: Vec<Option<Tensor>>,
        micro: u32,
    ) -> Result<Vec<Option<Tensor>>> {
        let again = Pass { mode: Mode::Recomputing, labels: &[], lengths: &lengths };
        let outputs =
            outputs.unwrap_or_else(|| self.run_layer(layer_op.layer, &inputs, again, micro));
        let layer = &self.partition.layers[layer_op.layer];
        self.probes.recorder().enter_layer(layer, Phase::Backward, micro);
        self.probes.recorder().watch_backward(&outputs)?;
        let pairs = outputs.iter().zip(&gradients).filter(|(output, _)| output.requires_grad());
        let roots: Vec<_> =
            pairs.filter_map(|(output, gradient)| Some((output, gradient.as_ref()?))).collect();
        if !roots.is_empty() {
            autograd::backward(&roots)?;
        }
        let input_gradients = inputs.iter().map(autograd::take_gradient).collect();
        drop((inputs, outputs, gradients));
        self.probes.recorder().leave_layer();
        self.zero.collect(layer_op);
        Ok(input_gradients)
    }

    fn run_layer(&self, index: usize, inputs: &[Tensor], pass: Pass, micro: u32) -> Vec<Tensor> {
        // Seed by the samples and the layer, so that dropout is the same under any layout, after a
        // resume and on recomputation.
        let key = [self.config.train.seed, self.samples(micro).start, index as u64];
        tch::manual_seed(xxh3_64(key.map(u64::to_le_bytes).as_flattened()) as i64);
        let layer = &self.partition.layers[index];
        let phase =
            if matches!(pass.mode, Mode::Training) { Phase::Forward } else { Phase::Recompute };
        self.probes.recorder().enter_layer(layer, phase, micro);
        let outputs = self.partition.run_layer(index, inputs, self.zero, Some(self.probes), pass);
        self.probes.recorder().inspect(Some(layer.scope), &outputs);
        self.probes.recorder().leave_layer();
        outputs
    }

    fn loss(&self, outputs: &[Tensor], labels: &[Tensor], totals: &mut Totals) -> Result<Tensor> {
        let (sum, count) = (self.partition.loss)(outputs, labels);
        let shapes = (sum.size(), count.size());
        ensure!(
            sum.numel() == 1 && count.numel() == 1,
            "the loss must give two scalars, not tensors of {shapes:?}"
        );
        self.probes.recorder().inspect(Some(0), std::slice::from_ref(&sum));
        let scalar = |tensor: &Tensor| {
            to_device(&tensor.detach().view([0; 0]), sum.device()).to_kind(Kind::Double)
        };
        totals.losses.extend([scalar(&sum), scalar(&count)]);
        Ok(sum)
    }

    /// Sends or receives a message through its hook. `body` returns its result and the bytes moved.
    fn transfer<T>(
        &self,
        kind: HookKind,
        layer_op: &LayerOp,
        body: impl FnOnce() -> Result<(T, u64)>,
    ) -> Result<T> {
        let node = self.partition.layers[layer_op.layer].uses[0];
        let wait = if kind == HookKind::Send { Wait::Send } else { Wait::Receive };
        let timed = || self.probes.wait(wait, Phase::Idle, Some(node), body);
        let (result, bytes) =
            self.probes.fire(node, kind, timed)?.context("a boundary has no hook")?;
        self.probes.moved(Some(node), bytes);
        Ok(result)
    }

    fn samples(&self, micro: u32) -> Range<u64> {
        samples(self.config, self.grid, self.position, micro)
    }
}

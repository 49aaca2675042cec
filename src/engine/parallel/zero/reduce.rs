//! Adds up gradients over micro-batches, replicas and the stages that share a weight.
//!
//! A missing gradient travels as zeros, so no collective depends on what backward reached.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Zero;
use super::weight::part;
use crate::engine::ffi::autograd::take_gradient;
use crate::engine::partition::LayerOp;
use crate::engine::probes::Wait;
use crate::plan::shards::{Entry, padded_piece};
use crate::protocol::Phase;

/// For a tied weight of this many elements or more, the wait for the other stage is timed apart.
const LARGE_TIE: usize = 1 << 20;

impl Zero {
    pub fn drop_gradients(&mut self) {
        self.reduced.clear();
        for weight in self.weights.values_mut() {
            (weight.unreduced, weight.gradient, weight.touched) = (None, None, false);
        }
    }

    /// Takes over the gradients that a layer's backward has left on its weights.
    pub fn collect(&mut self, layer_op: &LayerOp) {
        for need in &layer_op.needs {
            let complete = layer_op.reduce.iter().any(|due| due.unit == need.unit);
            self.for_each_weight(need.unit, |weight| {
                // Autograd sums fp32 gradients in place, so leave them until the unit's last use.
                if !complete && weight.leaf.kind() == Kind::Float {
                    return;
                }
                let Some(gradient) = take_gradient(&weight.leaf) else { return };
                let gradient = gradient.reshape([gradient.numel() as i64]);
                weight.touched = true;
                match &mut weight.unreduced {
                    Some(sum) => *sum += gradient,
                    None => weight.unreduced = Some(gradient.to_kind(Kind::Float)),
                }
            });
        }
    }

    /// The rows of a packed gradient: one for each replica from ZeRO stage 2 on, or else one.
    fn gradient_rows(&self) -> u32 {
        if self.level >= 2 { self.grid.replicas } else { 1 }
    }

    /// A unit's trainable parameters, each with its width in a row.
    fn columns(&self, unit: usize) -> Vec<(usize, i64)> {
        let entries = self.units[unit].parameters.iter().map(|&id| (id, &self.plan.entries[id]));
        let width = |entry: &Entry| padded_piece(entry.elements, self.gradient_rows()) as i64;
        entries.filter(|(_, entry)| entry.trainable).map(|(id, entry)| (id, width(entry))).collect()
    }

    pub(super) fn start_reduce(&mut self, unit: usize) -> Result<()> {
        self.finish_reduce()?;
        let (probes, node) = (self.probes.clone(), self.anchor(unit));
        probes.wait(Wait::Reduce, Phase::Reduce, node, || {
            let rows = self.pack(unit);
            let (group, replicas) = (&self.groups.replicas, u64::from(self.grid.replicas));
            let (pending, rounds) = match self.level {
                2.. => (group.reduce_scatter(&rows)?, 1),
                _ => (group.all_reduce(&rows)?, 2),
            };
            probes.moved(node, rounds * 2 * 4 * rows.numel() as u64 * (replicas - 1) / replicas);
            self.reducing = Some((unit, pending));
            Ok(())
        })
    }

    fn pack(&mut self, unit: usize) -> Tensor {
        let (rows, columns) = (i64::from(self.gradient_rows()), self.columns(unit));
        let block = |(id, width): (usize, i64)| {
            let weight = self.weights.get_mut(&id).expect("a unit's parameters are held");
            let padded = match weight.unreduced.take() {
                Some(whole) if whole.numel() as i64 == rows * width => whole,
                Some(whole) => whole.constant_pad_nd([0, rows * width - whole.numel() as i64]),
                None => Tensor::zeros([rows * width], (Kind::Float, weight.master.device())),
            };
            padded.view([rows, width])
        };
        let mut blocks: Vec<_> = columns.into_iter().map(block).collect();
        if blocks.len() == 1 { blocks.remove(0) } else { Tensor::cat(&blocks, 1) }
    }

    fn finish_reduce(&mut self) -> Result<()> {
        let Some((unit, pending)) = self.reducing.take() else { return Ok(()) };
        self.probes.wait(Wait::Reduce, Phase::Reduce, self.anchor(unit), || {
            let flat = pending.finish()?.flatten(0, -1);
            match self.reduced.get_mut(&unit) {
                Some(sum) => *sum += flat,
                None => drop(self.reduced.insert(unit, flat)),
            }
            Ok(())
        })
    }

    /// Ends the step's reductions. Afterwards each weight has the gradient of its owned piece.
    pub fn finish_gradients(&mut self) -> Result<()> {
        self.finish_reduce()?;
        for (&unit, flat) in &self.reduced {
            let mut offset = 0;
            for (id, width) in self.columns(unit) {
                let weight = self.weights.get_mut(&id).expect("a unit's parameters are held");
                let first = if self.level >= 2 { weight.owned.start } else { 0 };
                weight.gradient = Some(part(&flat.narrow(0, offset, width), &weight.owned, first));
                offset += width;
            }
        }
        if self.grid.replicas == 1 {
            self.weights.values_mut().for_each(|weight| weight.gradient = weight.unreduced.take());
        }
        self.reduce_ties()
    }

    /// Every copy of a tied weight gets the same sum, and so stays equal to the bit.
    fn reduce_ties(&mut self) -> Result<()> {
        for (&id, weight) in &mut self.weights {
            let entry = &self.plan.entries[id];
            let Some(group) = self.groups.ties.get(&entry.stages).filter(|_| entry.trainable)
            else {
                continue;
            };
            let unit = self.units.iter().find(|unit| unit.parameters.contains(&id));
            let node = unit.and_then(|unit| unit.users.first()).map(|user| user.1);
            let gradient = weight.gradient.get_or_insert_with(|| weight.master.zeros_like());
            let mut phase = Phase::Idle;
            if gradient.numel() >= LARGE_TIE {
                self.probes.wait(Wait::Reduce, phase, None, || group.sum(&[0.0]))?;
                phase = Phase::Reduce;
            }
            self.probes.wait(Wait::Reduce, phase, node, || {
                group.all_reduce(gradient)?.finish().map(drop)
            })?;
            let holders = group.size as u64;
            self.probes.moved(node, 2 * 2 * 4 * gradient.numel() as u64 * (holders - 1) / holders);
        }
        Ok(())
    }
}

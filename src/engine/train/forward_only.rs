//! A forward pass outside any step, for generating and validating.

use anyhow::Result;
use tch::Tensor;

use super::Trainer;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::Pass;
use crate::engine::parallel::{Direction, Label};
use crate::engine::partition::{LayerOp, layer_schedule};
use crate::plan::schedule::Instruction;

impl Trainer<'_> {
    pub(super) fn forward_schedule(&self) -> Vec<LayerOp> {
        let layers = self.partition.stages[self.grid.stage as usize].clone();
        let (units, plan, parallel) = (&self.zero.units, &self.zero.plan, &self.config.parallel);
        layer_schedule(&[Instruction::Forward(0)], layers, 0..0, units, plan, parallel).remove(0).1
    }

    /// Runs this stage's layers: the first stage's on `inputs`, and a later one's on what it is sent.
    /// The inner error is the model's, or that of `inputs`.
    ///
    /// With an error or with no tensors nothing is computed, and no tensors are passed on. The
    /// weights are still gathered, since the other replicas need this rank's share.
    pub(super) fn forward_only(
        &mut self,
        layer_ops: &[LayerOp],
        micro_batch: u32,
        mut inputs: Result<Vec<Tensor>>,
        pass: Pass,
    ) -> Result<Result<Vec<Tensor>>> {
        let label = Label { step: self.counters.step, micro_batch, direction: Direction::Forward };
        if let Some(link) = &self.groups.previous {
            inputs = inputs.and(Ok(link.receive(label)?.0.into_iter().flatten().collect()));
        }
        let mut tensors = inputs;
        for layer_op in layer_ops {
            self.zero.before(layer_op)?;
            if let Ok(inputs) = &tensors
                && !inputs.is_empty()
            {
                let run =
                    || Ok(self.partition.run_layer(layer_op.layer, inputs, &self.zero, None, pass));
                tensors = caught(run);
            }
            self.zero.after(layer_op)?;
        }
        if let Some(link) = &self.groups.next {
            let slots = tensors.iter().flatten().map(|tensor| Some(tensor.shallow_clone()));
            link.send(label, &slots.collect::<Vec<_>>())?;
            link.flush()?;
        }
        self.probes.recorder().restart_clock();
        Ok(tensors)
    }
}

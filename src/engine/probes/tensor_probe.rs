//! The interface of a hook kind that reads a module's outputs and their gradients.

use tch::Tensor;

use crate::protocol::ModuleSample;

/// Sums of squares over this rank's share of a module's parameters.
#[derive(Clone, Copy, Default)]
pub struct ParameterNorms {
    pub gradient: Option<f64>,
    pub weight: Option<f64>,
    pub update: Option<f64>,
}

/// Measures one sampled step, at the modules that have a hook of its kind. Its time is charged to
/// those hooks and not to the modules. It must not change a tensor or wait for the GPU.
pub trait TensorProbe {
    /// Gets a module's first float output, once for each micro-batch.
    fn output(&mut self, node: usize, output: &Tensor);
    fn gradient(&mut self, node: usize, gradient: &Tensor);
    /// Called when the step's work is all queued, to start any copy from the GPU.
    fn end_step(&mut self) {}
    /// Called before `report`, once the GPU has finished the step.
    fn settle(&mut self) {}
    /// Adds the figures to a module's row. `scale` converts gradients to those of the mean loss.
    fn report(&self, row: &mut ModuleSample, scale: f64, norms: ParameterNorms);
}

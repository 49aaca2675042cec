//! What a layer costs, from a dry run with tensors that have sizes and no values.
//!
//! Memory is freed as in a real run, when the last handle to it goes. Byte counts are floats, which
//! are exact at any real size and cannot overflow at an absurd one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// A layer's costs for one micro-batch. The bytes exclude the layer's input and its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerCost {
    pub forward_flops: u128,
    pub backward_flops: u128,
    pub output: f64,
    /// The bytes kept for backward, the output included.
    pub held: f64,
    pub forward_peak: f64,
    /// Backward's peak bytes, beyond `held` and the output's gradient.
    pub backward_peak: f64,
}

/// The share of a step that a stage of an evenly balanced pipeline spends idle.
pub fn ideal_bubble(stages: u32, micro_batches: u32) -> f64 {
    f64::from(stages - 1) / (f64::from(micro_batches) + f64::from(stages - 1))
}

/// The idle share for stages of these costs. Each extra micro-batch adds the slowest stage's time.
pub fn bubble(costs: &[f64], micro_batches: u32) -> f64 {
    let (sum, slowest) = (costs.iter().sum::<f64>(), costs.iter().copied().fold(0.0, f64::max));
    let step = sum + f64::from(micro_batches - 1) * slowest;
    1.0 - f64::from(micro_batches) * sum / (step * costs.len() as f64)
}

#[derive(Default)]
pub struct Allocator {
    live: Cell<f64>,
    pub peak: Cell<f64>,
}

impl Allocator {
    pub fn take(self: &Rc<Self>, bytes: f64) -> Block {
        self.touch(bytes);
        self.live.set(self.live.get() + bytes);
        Block { bytes, allocator: self.clone() }
    }

    /// Allocates `bytes` and frees them at once, which can only raise the peak.
    pub fn touch(&self, bytes: f64) {
        self.peak.set(self.peak.get().max(self.live.get() + bytes));
    }
}

pub struct Block {
    pub bytes: f64,
    allocator: Rc<Allocator>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.allocator.live.set(self.allocator.live.get() - self.bytes);
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub bytes: f64,
    block: Rc<Block>,
    /// The backward step that consumes this tensor's gradient; `None` if it needs no gradient.
    step: Option<usize>,
}

impl Tensor {
    pub fn needs_gradient(&self) -> bool {
        self.step.is_some()
    }
}

/// One step of backward.
#[derive(Default)]
struct Step {
    /// The step and the size of each input that needs a gradient.
    inputs: Vec<(usize, f64)>,
    saved: Vec<Tensor>,
    weight_gradients: f64,
    hands_gradient_on: bool,
}

#[derive(Default)]
pub struct DryRun {
    allocator: Rc<Allocator>,
    steps: RefCell<Vec<Step>>,
    flops: Cell<(u128, u128)>,
}

impl DryRun {
    /// The layer's input, which counts no memory here because the previous layer owns it.
    pub fn input(&self, bytes: f64, needs_gradient: bool) -> Tensor {
        let step = needs_gradient.then(|| self.push(Step::default()));
        Tensor { bytes, block: Rc::new(self.allocator.take(0.0)), step }
    }

    /// An operation whose weights, if they train, get gradients of `trained` bytes.
    pub fn apply(&self, bytes: f64, inputs: &[&Tensor], trained: f64) -> Tensor {
        let inputs: Vec<_> = inputs.iter().filter_map(|it| Some((it.step?, it.bytes))).collect();
        let step = (trained > 0.0 || !inputs.is_empty())
            .then(|| self.push(Step { inputs, weight_gradients: trained, ..Step::default() }));
        Tensor { bytes, block: Rc::new(self.allocator.take(bytes)), step }
    }

    pub fn view(&self, bytes: f64, of: &Tensor) -> Tensor {
        Tensor { bytes, block: of.block.clone(), ..self.apply(0.0, &[of], 0.0) }
    }

    /// An addition. Backward passes the sum's gradient to both terms without a copy.
    pub fn add(&self, first: &Tensor, second: &Tensor) -> Tensor {
        self.sum(first.bytes, first, second)
    }

    pub fn add_in_place(&self, sum: &Tensor, term: &Tensor) -> Tensor {
        Tensor { bytes: sum.bytes, block: sum.block.clone(), ..self.sum(0.0, sum, term) }
    }

    fn sum(&self, bytes: f64, first: &Tensor, second: &Tensor) -> Tensor {
        let sum = self.apply(bytes, &[first, second], 0.0);
        if let Some(step) = sum.step {
            self.steps.borrow_mut()[step].hands_gradient_on = true;
        }
        sum
    }

    /// Keeps `tensors` alive for the backward of the operation that made `output`.
    pub fn save(&self, output: &Tensor, tensors: &[&Tensor]) {
        if let Some(step) = output.step {
            self.steps.borrow_mut()[step].saved.extend(tensors.iter().copied().cloned());
        }
    }

    /// Counts a matrix product's FLOPs. Backward repeats it for each factor that needs a gradient.
    pub fn count(&self, multiply_adds: u128, gradients: [bool; 2]) {
        let ((forward, backward), flops) = (self.flops.get(), 2 * multiply_adds);
        let repeats = gradients.into_iter().map(u128::from).sum::<u128>();
        self.flops.set((forward + flops, backward + repeats * flops));
    }

    /// Runs backward from the layer's output. Every other tensor must have gone out of scope.
    pub fn finish(&self, output: Tensor) -> LayerCost {
        let (allocator, (forward_flops, backward_flops)) = (&self.allocator, self.flops.get());
        let (held, forward_peak) = (allocator.live.get(), allocator.peak.get());
        allocator.peak.set(held);
        let mut steps = self.steps.take();
        let mut gradients = vec![None; steps.len()];
        if let Some(step) = output.step {
            gradients[step] = Some(Rc::new(allocator.take(0.0)));
        }
        let mut of_weights = Vec::new();
        while let Some(step) = steps.pop() {
            let Some(Some(gradient)) = gradients.pop() else { continue };
            of_weights.push(allocator.take(step.weight_gradients));
            let part = |&(_, bytes): &(usize, f64)| match step.hands_gradient_on {
                true => gradient.clone(),
                false => Rc::new(allocator.take(bytes)),
            };
            let parts: Vec<_> = step.inputs.iter().map(part).collect();
            for (&(input, _), part) in step.inputs.iter().zip(parts) {
                gradients[input] = Some(part);
            }
        }
        let (output, backward_peak) = (output.bytes, allocator.peak.get() - held);
        LayerCost { forward_flops, backward_flops, output, held, forward_peak, backward_peak }
    }

    fn push(&self, step: Step) -> usize {
        let mut steps = self.steps.borrow_mut();
        steps.push(step);
        steps.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two 8×8 linears on 4 rows of fp32.
    fn two_linears(trains: [bool; 2]) -> LayerCost {
        let run = DryRun::default();
        let linear = |x: Tensor, trains: bool| {
            let y = run.apply(128.0, &[&x], if trains { 256.0 } else { 0.0 });
            run.count(4 * 8 * 8, [x.needs_gradient(), trains]);
            run.save(&y, trains.then_some(&x).as_slice());
            y
        };
        run.finish(trains.into_iter().fold(run.input(128.0, false), linear))
    }

    #[test]
    fn a_frozen_layer_saves_flops_and_activations() {
        let [both, first] = [[true, true], [true, false]].map(two_linears);
        let total = |cost: LayerCost| cost.forward_flops + cost.backward_flops;
        assert_eq!((total(both), total(first)), (2560, 2048));
        assert_eq!((both.held, first.held, first.forward_peak), (256.0, 128.0, 256.0));
        // Both weights' gradients; the hidden one has taken the place of the saved input.
        assert_eq!(both.backward_peak, 512.0);
    }

    #[test]
    fn uneven_stages_widen_the_bubble() {
        assert!((bubble(&[3.0; 4], 8) - ideal_bubble(4, 8)).abs() < 1e-12);
        assert_eq!((bubble(&[5.0], 3), ideal_bubble(2, 4)), (0.0, 0.2));
        assert!((bubble(&[1.0, 3.0], 4) - 10.0 / 26.0).abs() < 1e-12);
    }
}

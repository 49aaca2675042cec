//! Finds the first place that makes a non-finite value, while the step is replayed.

use tch::Tensor;

use super::segments::Attribution;
use crate::protocol::Phase;

#[derive(Clone, Copy)]
pub struct Origin {
    pub backward: bool,
    pub micro_batch: u32,
    /// The module that made the value; `None` if it came from the data.
    pub module: Option<usize>,
}

#[derive(Default)]
pub struct NonFiniteSearch {
    pub first: Option<Origin>,
}

impl NonFiniteSearch {
    pub fn inspect(&mut self, attribution: Attribution, module: Option<usize>, tensors: &[Tensor]) {
        if self.would_be_first(attribution) && tensors.iter().any(is_bad) {
            self.blame(attribution, module);
        }
    }

    pub fn blame(&mut self, attribution: Attribution, module: Option<usize>) {
        if self.would_be_first(attribution) {
            let (backward, micro_batch) = order(attribution);
            self.first = Some(Origin { backward, micro_batch, module });
        }
    }

    fn would_be_first(&self, attribution: Attribution) -> bool {
        self.first.is_none_or(|first| order(attribution) < (first.backward, first.micro_batch))
    }
}

/// The sort key for origins: all forward passes come before backward, whatever the schedule.
fn order(attribution: Attribution) -> (bool, u32) {
    (attribution.phase == Phase::Backward, attribution.micro_batch.unwrap_or(0))
}

fn is_bad(tensor: &Tensor) -> bool {
    if !tensor.is_floating_point() {
        return false;
    }
    let values = tensor.detach();
    // Minus infinity in a tensor that needs no gradient is taken to be a mask, and is allowed.
    let sound = if tensor.requires_grad() { values.isfinite() } else { values.lt(f64::INFINITY) };
    sound.all().int64_value(&[]) == 0
}

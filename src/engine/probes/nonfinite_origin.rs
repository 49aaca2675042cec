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
    /// Blames `module` if no earlier origin is known and `is_bad`, which is asked only then.
    pub fn blame_if(&mut self, at: Attribution, module: Option<usize>, is_bad: impl Fn() -> bool) {
        // All forward passes count as earlier than backward, whatever the schedule.
        let (backward, micro_batch) = (at.phase == Phase::Backward, at.micro_batch.unwrap_or(0));
        let is_later =
            |first: Origin| (first.backward, first.micro_batch) > (backward, micro_batch);
        if self.first.is_none_or(is_later) && is_bad() {
            self.first = Some(Origin { backward, micro_batch, module });
        }
    }
}

pub fn is_bad(tensor: &Tensor) -> bool {
    if !tensor.is_floating_point() {
        return false;
    }
    let values = tensor.detach();
    // Minus infinity in a tensor that needs no gradient is taken to be a mask, and is allowed.
    let sound = if tensor.requires_grad() { values.isfinite() } else { values.lt(f64::INFINITY) };
    sound.all().int64_value(&[]) == 0
}

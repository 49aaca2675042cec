//! Finds where a non-finite value was born, while the step is replayed.

use tch::Tensor;

use super::segments::Place;
use crate::protocol::Phase;

#[derive(Clone, Copy)]
pub struct Origin {
    pub backward: bool,
    pub micro_batch: u32,
    /// `None` for the data.
    pub module: Option<usize>,
}

#[derive(Default)]
pub struct Hunt {
    pub first: Option<Origin>,
}

impl Hunt {
    pub fn inspect(&mut self, place: Place, module: Option<usize>, tensors: &[Tensor]) {
        if self.would_be_first(place) && tensors.iter().any(is_bad) {
            self.blame(place, module);
        }
    }

    pub fn blame(&mut self, place: Place, module: Option<usize>) {
        if self.would_be_first(place) {
            let (backward, micro_batch) = order(place);
            self.first = Some(Origin { backward, micro_batch, module });
        }
    }

    fn would_be_first(&self, place: Place) -> bool {
        self.first.is_none_or(|first| order(place) < (first.backward, first.micro_batch))
    }
}

/// Forward comes before backward, whatever the schedule.
fn order(place: Place) -> (bool, u32) {
    (place.phase == Phase::Backward, place.micro_batch.unwrap_or(0))
}

fn is_bad(tensor: &Tensor) -> bool {
    if !tensor.is_floating_point() {
        return false;
    }
    let values = tensor.detach();
    // A constant that holds minus infinity is a mask.
    let sound = if tensor.requires_grad() { values.isfinite() } else { values.lt(f64::INFINITY) };
    sound.all().int64_value(&[]) == 0
}

//! Sums of squares, for norms.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::readback::Readback;
use crate::engine::ffi::tensors::{read_ahead, vectorised, with_floats};

/// The number of values summed in fp32 at a time. Short blocks keep the rounding error small.
const BLOCK: usize = 4096;

pub enum Squares {
    Known(f64),
    /// A norm that is still on the GPU, where reading each by itself would stall the queue.
    Queued(Tensor),
}

impl Squares {
    pub fn of(tensor: &Tensor) -> Self {
        match with_floats(tensor, sum_of_squares) {
            Some(sum) => Self::Known(sum),
            None if tensor.numel() == 0 => Self::Known(0.0),
            None => Self::Queued(tensor.to_kind(Kind::Float).norm()),
        }
    }

    /// The sums of squares of `before`, and of the change from `before` to `after`.
    pub fn with_change(mut before: Tensor, after: &Tensor) -> [Self; 2] {
        let in_one_pass = |old: &[f32]| with_floats(after, |new| sums_with_change(old, new));
        if let Some(sums) = with_floats(&before, in_one_pass).flatten() {
            return sums.map(Self::Known);
        }
        let whole = Self::of(&before);
        before -= after;
        [whole, Self::of(&before)]
    }
}

/// Sums of squares by id. Those computed on the GPU come to the host in one transfer.
pub struct SquaresById {
    known: BTreeMap<usize, f64>,
    queued: Vec<usize>,
    norms: Readback,
}

impl SquaresById {
    pub fn start(all: impl IntoIterator<Item = (usize, Squares)>) -> Self {
        let (mut known, mut queued, mut norms) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (id, squares) in all {
            match squares {
                Squares::Known(sum) => drop(known.insert(id, sum)),
                Squares::Queued(norm) => {
                    queued.push(id);
                    norms.push(norm);
                }
            }
        }
        Self { known, queued, norms: Readback::start(&norms) }
    }

    /// As for a `Readback`, the GPU must have been waited for since `start`.
    pub fn finish(mut self) -> BTreeMap<usize, f64> {
        let squares = self.norms.finish().into_iter().map(|norm| norm.powi(2));
        self.known.extend(self.queued.into_iter().zip(squares));
        self.known
    }
}

fn sum_of_squares(values: &[f32]) -> f64 {
    values.chunks(BLOCK).map(|block| block_sum(block, block, |value, _| value)).sum()
}

/// The sums of squares of `before` and of the change. Each block is read twice while it is cached.
fn sums_with_change(before: &[f32], after: &[f32]) -> [f64; 2] {
    before.chunks(BLOCK).zip(after.chunks(BLOCK)).fold([0.0; 2], |[whole, change], (old, new)| {
        let change = change + block_sum(old, new, |old, new| old - new);
        [whole + sum_of_squares(old), change]
    })
}

/// Sums the squares of `term` over one block. Independent lanes let the compiler vectorise.
fn block_sum(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<32>(), right.as_chunks::<32>());
    let lanes = vectorised(
        #[inline(always)]
        || {
            let mut lanes = [0.0_f32; 32];
            for (left, right) in left.iter().zip(right) {
                read_ahead(left);
                read_ahead(right);
                for lane in 0..32 {
                    let value = term(left[lane], right[lane]);
                    lanes[lane] += value * value;
                }
            }
            lanes
        },
    );
    let rest = left_rest.iter().zip(right_rest).map(|(&left, &right)| term(left, right));
    f64::from(lanes.iter().sum::<f32>() + rest.map(|value| value * value).sum::<f32>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(all: [Squares; 2]) -> Vec<f64> {
        SquaresById::start(all.into_iter().enumerate()).finish().into_values().collect()
    }

    #[test]
    fn both_ways_agree() {
        let values = Tensor::arange(5000, (Kind::Float, tch::Device::Cpu));
        let all = [Squares::of(&values.to_kind(Kind::Double)), Squares::of(&values)];
        assert!(matches!(all, [Squares::Queued(_), Squares::Known(_)]));
        for sum in read(all) {
            assert!((sum / (4999.0 * 5000.0 * 9999.0 / 6.0) - 1.0).abs() < 1e-5);
        }
    }

    #[test]
    fn a_change_is_measured_beside_the_values_before_it() {
        for kind in [Kind::Float, Kind::Double] {
            let before = Tensor::full([5000], 3.0, (kind, tch::Device::Cpu));
            let both = Squares::with_change(before.copy(), &(before + 0.5));
            for (sum, expected) in read(both).iter().zip([45_000.0, 1250.0]) {
                assert!((sum / expected - 1.0).abs() < 1e-5, "{kind:?}: {sum}");
            }
        }
    }
}

//! Sums of squares, for norms.

use tch::{Kind, Tensor};

use super::ffi::tensors::{vectorised, with_floats};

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

    pub fn read_all<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Vec<f64> {
        let queued = all.clone().filter_map(|squares| match squares {
            Self::Known(_) => None,
            Self::Queued(norm) => Some(norm),
        });
        let mut norms = read_rows(&queued.collect::<Vec<_>>()).into_iter();
        let read = |squares: &Self| match squares {
            Self::Known(sum) => *sum,
            Self::Queued(_) => norms.next().unwrap_or(f64::NAN).powi(2),
        };
        all.map(read).collect()
    }
}

/// Brings tensors of one shape to the host in a single transfer.
pub fn read_rows(rows: &[&Tensor]) -> Vec<f64> {
    if rows.is_empty() {
        return Vec::new();
    }
    Vec::try_from(Tensor::stack(rows, 0).flatten(0, -1)).expect("a flat tensor converts")
}

/// Independent lanes let the compiler vectorise, and short blocks keep fp32's error small.
fn sum_of_squares(values: &[f32]) -> f64 {
    values
        .chunks(4096)
        .map(|block| {
            vectorised(
                #[inline(always)]
                || block_sum(block),
            )
        })
        .sum()
}

#[inline(always)]
fn block_sum(block: &[f32]) -> f64 {
    let (rows, rest) = block.as_chunks::<32>();
    let mut lanes = [0.0_f32; 32];
    for row in rows {
        for lane in 0..32 {
            lanes[lane] += row[lane] * row[lane];
        }
    }
    f64::from(lanes.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_agree() {
        let values = Tensor::arange(5000, (Kind::Float, tch::Device::Cpu));
        let all = [Squares::of(&values.to_kind(Kind::Double)), Squares::of(&values)];
        assert!(matches!(all, [Squares::Queued(_), Squares::Known(_)]));
        for sum in Squares::read_all(all.iter()) {
            assert!((sum / (4999.0 * 5000.0 * 9999.0 / 6.0) - 1.0).abs() < 1e-5);
        }
    }
}

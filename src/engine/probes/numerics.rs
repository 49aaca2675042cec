//! The `numerics` hook: statistics of outputs and their gradients. It never reads a weight, so
//! sharding does not concern it.

use std::collections::HashMap;

use tch::{Kind, Tensor};

use super::readback::Readback;
use super::tensor_probe::{ParameterNorms, TensorProbe};
use crate::engine::ffi::tensors::{read_ahead, vectorised, with_floats};
use crate::protocol::{Distribution, ModuleSample, Numerics, Real};

const LANES: usize = 16;
const BINS: usize = 16;
const HISTOGRAM_SAMPLES: usize = 256;

#[derive(Clone, Default, Debug, PartialEq)]
struct Statistics {
    count: u64,
    sum: f64,
    squares: f64,
    max_abs: f64,
    zeros: u64,
    non_finite: u64,
    histogram: [u64; BINS],
}

impl Statistics {
    fn add_values(&mut self, values: &[f32]) {
        self.count += values.len() as u64;
        for block in values.chunks(4096) {
            let (rows, rest) = block.as_chunks::<LANES>();
            if !vectorised(
                #[inline(always)]
                || self.add_finite_rows(rows),
            ) {
                rows.as_flattened().iter().for_each(|&value| self.add_one(value));
            }
            rest.iter().for_each(|&value| self.add_one(value));
        }
        for value in values.iter().step_by(stride(values.len())) {
            if value.is_finite() && *value != 0.0 {
                let exponent = (value.to_bits() >> 23 & 0xff) as i64 - 127;
                self.histogram[((exponent + 24) / 2).clamp(0, BINS as i64 - 1) as usize] += 1;
            }
        }
    }

    /// The vectorised path. Returns false and adds nothing if a value or a square is not finite.
    #[inline(always)]
    fn add_finite_rows(&mut self, rows: &[[f32; LANES]]) -> bool {
        let (mut sums, mut squares, mut most, mut zeros) =
            ([0.0_f32; LANES], [0.0_f32; LANES], [0.0_f32; LANES], [0_u32; LANES]);
        for row in rows {
            read_ahead(row);
            for lane in 0..LANES {
                let value = row[lane];
                sums[lane] += value;
                squares[lane] += value * value;
                most[lane] = if value.abs() < most[lane] { most[lane] } else { value.abs() };
                zeros[lane] += u32::from(value == 0.0);
            }
        }
        let total = |lanes: [f32; LANES]| lanes.into_iter().map(f64::from).sum::<f64>();
        let finite = total(squares).is_finite();
        if finite {
            self.sum += total(sums);
            self.squares += total(squares);
            self.max_abs = most.into_iter().map(f64::from).fold(self.max_abs, f64::max);
            self.zeros += u64::from(zeros.iter().sum::<u32>());
        }
        finite
    }

    fn add_one(&mut self, value: f32) {
        let value = f64::from(value);
        if !value.is_finite() {
            self.non_finite += 1;
            return;
        }
        self.sum += value;
        self.squares += value * value;
        self.max_abs = self.max_abs.max(value.abs());
        self.zeros += u64::from(value == 0.0);
    }

    /// Adds in a row of figures that `device_row` computed.
    fn add_row(&mut self, row: &[f64]) {
        self.sum += row[0];
        self.squares += row[1] * row[1];
        self.max_abs = self.max_abs.max(row[2]);
        self.zeros += row[3] as u64;
        self.non_finite += row[4] as u64;
        self.histogram.iter_mut().zip(&row[5..]).for_each(|(bin, more)| *bin += *more as u64);
    }

    fn distribution(&self, scale: f64) -> Distribution {
        let finite = (self.count - self.non_finite).max(1) as f64;
        let mean = self.sum / finite;
        let std = (self.squares / finite - mean * mean).max(0.0).sqrt();
        let mut histogram = vec![0; BINS];
        let shift = (scale.log2() / 2.0).round() as i64;
        for (bin, count) in (0_i64..).zip(self.histogram) {
            histogram[bin.saturating_add(shift).clamp(0, BINS as i64 - 1) as usize] += count;
        }
        Distribution {
            count: self.count,
            mean: Real(mean * scale),
            std: Real(std * scale),
            max_abs: Real(self.max_abs * scale),
            zeros: self.zeros,
            non_finite: self.non_finite,
            histogram,
        }
    }
}

/// The histogram's sampling stride, which is odd so that the samples do not all hit one channel.
fn stride(count: usize) -> usize {
    (count / HISTOGRAM_SAMPLES) | 1
}

/// Computes a tensor's statistics on its device, with operations that never make the host wait.
fn device_row(values: &Tensor) -> Tensor {
    let values = values.flatten(0, -1);
    let finite = values.nan_to_num(0.0, 0.0, 0.0);
    let sample =
        finite.slice(0, 0, None, stride(values.numel()) as i64).abs().to_kind(Kind::Double);
    let bins =
        ((sample.log2() + 24.0) / 2.0).floor().clamp(0.0, BINS as f64 - 1.0).to_kind(Kind::Int64);
    let empty = Tensor::zeros([BINS as i64], (Kind::Double, values.device()));
    let scalars = [
        finite.sum(Kind::Float),
        finite.to_kind(Kind::Float).norm(),
        finite.abs().max(),
        values.eq(0).sum(Kind::Int64),
        values.isfinite().logical_not().sum(Kind::Int64),
    ];
    let scalars = Tensor::stack(&scalars.map(|scalar| scalar.to_kind(Kind::Double)), 0);
    Tensor::cat(&[scalars, empty.index_add(0, &bins, &sample.ne(0).to_kind(Kind::Double))], 0)
}

/// A node, and whether the statistics are of its output's gradient rather than its output.
type Key = (usize, bool);

#[derive(Default)]
pub struct StatisticsByModule {
    numerics: HashMap<Key, Statistics>,
    /// The tensors that were measured on the GPU, and a row of figures for each.
    queued: Vec<Key>,
    rows: Vec<Tensor>,
    readback: Readback,
}

impl StatisticsByModule {
    fn add(&mut self, key: Key, tensor: &Tensor) {
        let statistics = self.numerics.entry(key).or_default();
        let mut add = |values: &[f32]| statistics.add_values(values);
        if with_floats(tensor, &mut add).is_some() || tensor.numel() == 0 {
            return;
        }
        let values = tensor.detach();
        if values.device().is_cuda() {
            statistics.count += values.numel() as u64;
            self.queued.push(key);
            self.rows.push(device_row(&values));
        } else {
            with_floats(&values.to_kind(Kind::Float).contiguous(), add);
        }
    }
}

impl TensorProbe for StatisticsByModule {
    fn output(&mut self, node: usize, output: &Tensor) {
        self.add((node, false), output);
    }

    fn gradient(&mut self, node: usize, gradient: &Tensor) {
        self.add((node, true), gradient);
    }

    fn end_step(&mut self) {
        self.readback = Readback::start(&std::mem::take(&mut self.rows));
    }

    fn settle(&mut self) {
        let rows = std::mem::take(&mut self.readback).finish();
        for (key, row) in self.queued.drain(..).zip(rows.chunks(5 + BINS)) {
            self.numerics.entry(key).or_default().add_row(row);
        }
    }

    fn report(&self, row: &mut ModuleSample, scale: f64, norms: ParameterNorms) {
        let of = |is_gradient| self.numerics.get(&(row.module as usize, is_gradient));
        let root = |squares: f64| Real(squares.sqrt());
        row.numerics = Some(Box::new(Numerics {
            output: of(false).map(|statistics| statistics.distribution(1.0)),
            gradient: of(true).map(|statistics| statistics.distribution(scale)),
            grad_norm: norms.gradient.map(|squares| root(squares * scale.powi(2))),
            weight_norm: norms.weight.map(root),
            update_norm: norms.update.map(root),
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_and_device_give_the_same_figures() {
        let mut values = [3.0, -3.0, 0.0, 0.5].repeat(50);
        values.extend([f32::NAN, f32::NEG_INFINITY, 0.0, -4.0, 4.0]);
        let mut host = Statistics::default();
        host.add_values(&values[..200]);
        host.add_values(&values[200..]);
        let mut device = Statistics { count: 205, ..Statistics::default() };
        device.add_row(&Readback::start(&[device_row(&Tensor::from_slice(&values))]).finish());
        for statistics in [host, device] {
            let found = statistics.distribution(1.0);
            assert_eq!(
                (found.count, found.zeros, found.non_finite, found.max_abs.0),
                (205, 51, 2, 4.0)
            );
            assert!((found.mean.0 - 25.0 / 203.0).abs() < 1e-6);
            assert!((found.std.0.powi(2) + found.mean.0.powi(2) - 944.5 / 203.0).abs() < 1e-4);
            assert_eq!(found.histogram[11..14], [50, 100, 2]);
        }
    }
}

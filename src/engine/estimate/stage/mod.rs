//! Estimates a stage's memory and traffic on its first replica, which owns the largest pieces.

mod walk;

use std::ops::Range;

use serde::Serialize;

use super::layers::{Costs, element_bytes};
use crate::config::Config;
use crate::engine::nn::Role;
use crate::engine::parallel::moment_count;
use crate::engine::partition::{Partition, Unit};
use crate::plan::shards::{ShardPlan, padded_piece};

/// The estimate for one stage, with figures per rank.
#[derive(Clone, Debug, Serialize)]
pub struct StageEstimate {
    /// The names of the stage's first and last layers.
    pub layers: [String; 2],
    pub bytes: Bytes,
    /// Bytes sent and received.
    pub traffic: u64,
}

/// A rank's memory, with the same fields as in a snapshot's `ranks`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bytes {
    pub params: u64,
    pub grads: u64,
    pub optimizer: u64,
    pub activations: u64,
    pub peak: u64,
}

/// The bytes of one unit, a group of parameters that are gathered and reduced together.
#[derive(Default)]
struct Sizes {
    /// The whole weights, padded, in the run's precision.
    weights: f64,
    /// The whole gradients in fp32. `packed` is their size once padded for a reduce.
    gradients: f64,
    packed: f64,
    largest_gradient: f64,
    /// Whether a collective must first copy several tensors into one buffer.
    copies_weights: bool,
    copies_gradients: bool,
}

pub struct Stage<'a> {
    config: &'a Config,
    partition: &'a Partition,
    plan: &'a ShardPlan,
    costs: &'a Costs,
    gpu: bool,
    index: u32,
    layers: Range<usize>,
    first_backward: usize,
    level: u8,
    units: Vec<Unit>,
}

impl<'a> Stage<'a> {
    pub fn new(
        config: &'a Config,
        partition: &'a Partition,
        plan: &'a ShardPlan,
        costs: &'a Costs,
        gpu: bool,
        index: u32,
    ) -> Self {
        let layers = partition.stages[index as usize].clone();
        let level = if config.parallel.data > 1 { config.parallel.zero } else { 0 };
        let (first_backward, units) =
            (partition.first_backward_layer(plan), partition.units(plan, index));
        Self { config, partition, plan, costs, gpu, index, layers, first_backward, level, units }
    }

    pub fn estimate(&self) -> StageEstimate {
        // Once the pipeline is full, each further micro-batch adds the same amount, so extrapolate.
        let micro_batches = self.config.micro_batches();
        let walked = micro_batches.min(self.config.parallel.pipeline + 3);
        let mut figures = self.walk(walked);
        if walked < micro_batches {
            for (figure, before) in figures.iter_mut().zip(self.walk(walked - 1)) {
                *figure += (*figure - before) * f64::from(micro_batches - walked);
            }
        }
        let ([peak, activations, traffic], [params, grads, optimizer]) = (figures, self.state());
        let bytes = Bytes {
            params: params as u64,
            grads: grads as u64,
            optimizer: optimizer as u64,
            activations: activations as u64,
            peak: (params + optimizer + peak) as u64,
        };
        let uses = |layer: usize| &self.partition.layers[layer].uses;
        // The last layer's first module is the final norm, so name the head by its last module.
        let is_last = self.layers.end == self.partition.layers.len();
        let last = uses(self.layers.end - 1);
        let ends = [uses(self.layers.start)[0], last[if is_last { last.len() - 1 } else { 0 }]];
        let layers = ends.map(|node| self.partition.path(node).into());
        StageEstimate { layers, bytes, traffic: (traffic + self.tie_traffic()) as u64 }
    }

    pub fn recomputes(&self, layer: usize) -> bool {
        let reached = layer >= self.first_backward;
        reached && self.config.model.recompute && self.partition.layers[layer].is_block
    }

    /// Parameters, gradients and optimizer state, as they are held between steps.
    fn state(&self) -> [f64; 3] {
        let (element, moments) = (element_bytes(self.config), moment_count(&self.config.optimizer));
        let (mut params, mut grads, mut optimizer) = (0.0, 0.0, 0.0);
        for &id in self.units.iter().flat_map(|unit| &unit.parameters) {
            let entry = &self.plan.entries[id];
            let piece = padded_piece(entry.elements, self.plan.parts) as f64;
            let whole = piece * f64::from(self.plan.parts) * element;
            let is_base = self.partition.tree.parameters[id].role == Role::Base;
            match (self.level, element < 4.0, entry.trainable) {
                (3, ..) if is_base => params += element * piece,
                _ if is_base => params += whole,
                (3, ..) => params += 4.0 * piece,
                (_, false, _) => params += whole,
                (_, true, false) => params += whole + 4.0 * piece,
                (_, true, true) => (params, optimizer) = (params + whole, optimizer + 4.0 * piece),
            }
            if entry.trainable {
                grads += 4.0 * if self.level >= 2 { piece } else { entry.elements as f64 };
                optimizer += 4.0 * piece * moments as f64;
            }
        }
        [params, grads, optimizer]
    }

    fn sizes(&self, unit: &Unit) -> Sizes {
        let entries = || unit.parameters.iter().map(|&id| &self.plan.entries[id]);
        let trained = || entries().filter(|entry| entry.trainable).map(|entry| entry.elements);
        let padded = |elements, parts| padded_piece(elements, parts) as f64 * f64::from(parts);
        let rows = if self.level >= 2 { self.plan.parts } else { 1 };
        let weights = entries().map(|entry| padded(entry.elements, self.plan.parts)).sum::<f64>();
        let gradients = trained().map(|elements| 4.0 * elements as f64).sum();
        let packed = trained().map(|elements| 4.0 * padded(elements, rows)).sum();
        Sizes {
            weights: weights * element_bytes(self.config),
            gradients,
            packed,
            largest_gradient: 4.0 * trained().max().unwrap_or(0) as f64,
            copies_weights: unit.parameters.len() > 1,
            copies_gradients: trained().count() > 1 || packed > gradients,
        }
    }

    fn tie_traffic(&self) -> f64 {
        let entries =
            self.units.iter().flat_map(|it| &it.parameters).map(|&id| &self.plan.entries[id]);
        let traffic = entries.filter(|entry| entry.trainable).map(|entry| {
            let piece = 4.0 * padded_piece(entry.elements, self.plan.parts) as f64;
            exchanged(2.0 * piece, entry.stages.len() as u32)
        });
        traffic.sum()
    }
}

/// What a rank sends and receives in an all-gather or a reduce-scatter of this many bytes.
fn exchanged(bytes: f64, ranks: u32) -> f64 {
    (2.0 * bytes * f64::from(ranks - 1) / f64::from(ranks)).floor()
}

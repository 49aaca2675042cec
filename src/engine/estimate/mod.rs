//! Estimates a run's costs without weights, for `dstop plan` and to refuse a run that cannot fit.

mod dry_ops;
mod layers;
mod memory_budget;
mod stage;

use serde::Serialize;

use self::dry_ops::MicroBatch;
pub use self::memory_budget::MemoryBudget;
pub(super) use self::memory_budget::refuse_if_too_large;
use self::stage::Stage;
pub use self::stage::{Bytes, StageEstimate};
use super::data::Outline;
use super::models::language_model;
use super::partition::Partition;
use crate::config::{Config, Parallel, Reshard};
use crate::error::Failure;
use crate::plan::cost::{bubble, ideal_bubble};

/// The estimated costs of one step on one layout.
#[derive(Clone, Debug)]
pub struct Estimate {
    pub parallel: Parallel,
    pub micro_batch: u32,
    pub micro_batches: u32,
    pub params: u64,
    pub trainable: u64,
    pub flops: Flops,
    pub bubble: f64,
    pub ideal_bubble: f64,
    pub stages: Vec<StageEstimate>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Flops {
    pub forward: u128,
    pub backward: u128,
    pub recompute: u128,
}

impl Estimate {
    /// Without an `outline`, only weights, gradients and optimizer state are counted.
    fn new(
        outline: Option<Outline>,
        partition: &Partition,
        config: &Config,
        gpu: bool,
    ) -> Result<Self, Failure> {
        let plan = partition.shard_plan(config)?;
        let costs = |batch| layers::costs(batch, partition, &plan, config, gpu);
        let (samples, chats) = (config.train.micro_batch, outline.and_then(|it| it.chats));
        let usual = costs(outline.map(|_| match chats {
            Some(sizes) => MicroBatch::of_chats(samples, sizes, false),
            None => MicroBatch::of_text(samples, config.seq_len()),
        }));
        // Chats differ in length: the work is that of a mean step, and the memory that of a large one.
        let largest = chats.map(|sizes| costs(Some(MicroBatch::of_chats(samples, sizes, true))));
        let largest = largest.as_ref().unwrap_or(&usual);
        let passes = u128::from(config.train.global_batch / config.train.micro_batch);
        let (mut flops, mut stages, mut work) = (Flops::default(), Vec::new(), Vec::new());
        for (index, range) in (0..).zip(&partition.stages) {
            let stage = Stage::new(config, partition, &plan, largest, gpu, index);
            let before = flops.total();
            for (layer, cost) in range.clone().zip(&usual.layers[range.clone()]) {
                flops.forward += passes * cost.forward_flops;
                flops.backward += passes * cost.backward_flops;
                flops.recompute +=
                    passes * cost.forward_flops * u128::from(stage.recomputes(layer));
            }
            work.push((flops.total() - before) as f64);
            stages.push(stage.estimate());
        }
        let micro_batches = config.micro_batches();
        Ok(Self {
            parallel: config.parallel.clone(),
            micro_batch: config.train.micro_batch,
            micro_batches,
            params: plan.entries.iter().map(|entry| entry.elements).sum(),
            trainable: plan.trainable_elements(),
            flops,
            bubble: bubble(&work, micro_batches).max(0.0),
            ideal_bubble: ideal_bubble(config.parallel.pipeline, micro_batches),
            stages,
        })
    }

    pub fn of(outline: Outline, config: &Config, gpu: bool) -> Result<Self, Failure> {
        Self::new(Some(outline), &lay_out(outline, config)?, config, gpu)
    }

    /// Every layout of as many ranks that the model and the global batch allow, this one included.
    pub fn of_all_layouts(
        outline: Outline,
        config: &Config,
        gpu: bool,
    ) -> Result<Vec<Self>, Failure> {
        let (ranks, global_batch) = (config.ranks(), config.train.global_batch);
        let most_stages = lay_out(outline, config)?.layers.len() as u32;
        let mut all = Vec::new();
        for stages in (1..=ranks.min(most_stages)).filter(|stages| ranks.is_multiple_of(*stages)) {
            let (mut other, replicas) = (config.clone(), ranks / stages);
            let divides = |micro: &u32| {
                u64::from(global_batch) % (u64::from(*micro) * u64::from(replicas)) == 0
            };
            let Some(micro_batch) = (1..=config.train.micro_batch).rfind(divides) else { continue };
            (other.parallel.pipeline, other.parallel.data) = (stages, replicas);
            other.train.micro_batch = micro_batch;
            if stages != config.parallel.pipeline {
                other.parallel.split.clear();
            }
            let partition = lay_out(outline, &other)?;
            let usual = if stages > 1 { Reshard::Step } else { Reshard::Layer };
            let both = |zero| [Reshard::Layer, Reshard::Step].map(|reshard| (zero, reshard));
            let choices = [[(0, usual), (1, usual)], both(2), both(3)];
            for &(zero, reshard) in &choices.as_flattened()[..if replicas > 1 { 6 } else { 1 }] {
                (other.parallel.zero, other.parallel.reshard) = (zero, reshard);
                all.push(Self::new(Some(outline), &partition, &other, gpu)?);
            }
        }
        Ok(all)
    }

    /// The stage with the highest peak.
    pub fn fullest(&self) -> &StageEstimate {
        self.stages.iter().max_by_key(|stage| stage.bytes.peak).expect("there is a stage")
    }

    /// Describes the ZeRO stage, with `reshard` where that makes a difference: `1`, `3 by step`.
    pub fn sharding(&self) -> String {
        match (self.parallel.data, self.parallel.zero, self.parallel.reshard) {
            (1, ..) => "0".into(),
            (_, zero @ (0 | 1), _) => zero.to_string(),
            (_, zero, Reshard::Layer) => format!("{zero} by layer"),
            (_, zero, Reshard::Step) => format!("{zero} by step"),
        }
    }

    /// Describes the layout, as in `2 stages × 4 replicas, ZeRO-3 by step`.
    pub fn layout(&self) -> String {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let Parallel { pipeline, data, .. } = self.parallel;
        let grid = format!("{} × {}", counted(pipeline, "stage"), counted(data, "replica"));
        match self.sharding().as_str() {
            "0" => grid,
            sharding => format!("{grid}, ZeRO-{sharding}"),
        }
    }
}

impl Flops {
    pub fn total(self) -> u128 {
        self.forward + self.backward + self.recompute
    }
}

pub(super) fn lay_out(outline: Outline, config: &Config) -> Result<Partition, Failure> {
    let no_data = Box::new(|_| Err("an estimate reads no data".into()));
    let model = language_model(outline.spec, config, no_data)?;
    Ok(Partition::new(model, config)?.0)
}

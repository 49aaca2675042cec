//! What each layer of a model costs, from a dry run of the model's own definitions.

use super::dry_ops::{DryCall, DryPass, MicroBatch};
use crate::config::{Config, Precision};
use crate::engine::nn::Value;
use crate::engine::partition::Partition;
use crate::plan::cost::{DryRun, LayerCost};
use crate::plan::shards::ShardPlan;

pub struct Costs {
    pub layers: Vec<LayerCost>,
    /// Bytes that go through every stage beside the hidden state: rotary cosines and sines.
    pub rotary_bytes: f64,
}

pub fn element_bytes(config: &Config) -> f64 {
    if config.train.precision == Precision::Bf16 { 2.0 } else { 4.0 }
}

/// Without a `batch` the model is a program's own, and its costs are left at 0.
pub fn costs(
    batch: Option<MicroBatch>,
    partition: &Partition,
    plan: &ShardPlan,
    config: &Config,
    gpu: bool,
) -> Costs {
    let count = partition.layers.len();
    let Some(batch) = batch else {
        return Costs { layers: vec![LayerCost::default(); count], rotary_bytes: 0.0 };
    };
    let (element, first_backward) = (element_bytes(config), partition.first_backward_layer(plan));
    // The sizes of the tensors that the next layer gets. The first gets token ids.
    let (mut sizes, mut rotary_bytes) = (vec![batch.tokens * 8.0], 0.0);
    let cost = |index: usize| {
        let run = &DryRun::default();
        let pass = DryPass { run, partition, plan, batch, element, gpu };
        let input =
            |(place, &bytes)| Value::Dry(run.input(bytes, place == 0 && index > first_backward));
        let inputs: Vec<_> = sizes.iter().enumerate().map(input).collect();
        let (node, definition) = partition.definition_of_layer(index);
        let mut outputs = definition(&DryCall { pass: &pass, node }, &inputs);
        sizes = outputs.iter().map(|it| it.dry().bytes).collect();
        rotary_bytes = sizes[1..].iter().sum::<f64>().max(rotary_bytes);
        outputs.truncate(1);
        run.finish(outputs[0].dry().clone())
    };
    Costs { layers: (0..count).map(cost).collect(), rotary_bytes }
}

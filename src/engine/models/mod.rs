//! The built-in language models, with the module paths and the maths of `transformers`.

mod batches;
mod gpt2;
mod llama;
mod lora;
mod parts;

pub use batches::corpus_data;
use tch::Tensor;

use super::data::{Family, ModelSpec};
use super::nn::{Data, Model};
use crate::config::Config;
use crate::error::Failure;

/// Describes a built-in model without allocating any weight.
pub fn language_model(spec: &ModelSpec, config: &Config, data: Data) -> Result<Model, Failure> {
    let (mut root, layers) = match &spec.family {
        Family::Gpt2(gpt2) => gpt2::build(spec, gpt2, config.seq_len().into()),
        Family::Llama(llama) => llama::build(spec, llama, config.seq_len().into()),
    };
    if let Some(lora) = &spec.lora {
        let key = if lora.weights.is_some() { "lora.source" } else { "lora.targets" };
        lora::apply(&mut root, &layers, lora).map_err(|error| config.error(key, error))?;
    }
    // The last layer has summed the loss already.
    let loss = |sum: &[Tensor], labels: &[Tensor]| {
        (sum[0].shallow_clone(), Tensor::from(labels[0].numel() as i64))
    };
    Ok(Model { layers: Some(layers), ..Model::new(root, data).loss(loss) })
}

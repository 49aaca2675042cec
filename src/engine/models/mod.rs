//! The built-in language models, with the module paths and the maths of `transformers`.

mod gpt2;
mod llama;
mod parts;

use tch::Tensor;

use super::data::{Corpus, Family, ModelSpec};
use super::nn::{Batch, Data, Model};

/// Describes a built-in model without allocating any weight.
pub fn language_model(spec: &ModelSpec, seq_len: u32, data: Data) -> Model {
    let (root, layers) = match &spec.family {
        Family::Gpt2(gpt2) => gpt2::build(spec, gpt2, seq_len.into()),
        Family::Llama(llama) => llama::build(spec, llama, seq_len.into()),
    };
    Model { layers: Some(layers), ..Model::new(root, data) }
}

/// A data source that opens the corpus at the first read, so that middle stages never open it.
pub fn corpus_data(corpus: Corpus, seq_len: u32) -> Data {
    let seq_len = i64::from(seq_len);
    let (mut opened, mut tokens) = (None, Vec::new());
    Box::new(move |positions| {
        let samples = match &mut opened {
            Some(samples) => samples,
            None => opened.insert(corpus.open()?),
        };
        tokens.clear();
        for position in positions {
            samples.read(position, &mut tokens)?;
        }
        let rows = Tensor::from_slice(&tokens).view([-1, seq_len + 1]);
        let from = |start| vec![rows.narrow(1, start, seq_len).contiguous()];
        Ok(Batch::new(from(0), from(1)))
    })
}

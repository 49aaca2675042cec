//! Turns a corpus's samples into the built-in models' micro-batches.

use std::ops::Range;

use tch::Tensor;

use crate::engine::data::{Chats, Corpus, Samples, Windows};
use crate::engine::nn::{Batch, Data};
use crate::error::Failure;

/// A data source that opens the corpus at the first read, so that a stage that needs none never does.
pub fn corpus_data(corpus: Corpus) -> Data {
    let mut opened = None;
    Box::new(move |positions| {
        let samples = match &mut opened {
            Some(samples) => samples,
            None => opened.insert(corpus.open()?),
        };
        Ok(match samples {
            Samples::Windows(windows) => rows(windows, positions)?,
            Samples::Chats(chats) => packed(chats, positions)?,
        })
    })
}

/// One row for each sample, in which every token is the label of the one before.
fn rows(samples: &mut Windows, positions: Range<u64>) -> Result<Batch, Failure> {
    let (count, mut tokens) = (positions.end - positions.start, Vec::new());
    positions.into_iter().try_for_each(|position| samples.read(position, &mut tokens))?;
    let rows = Tensor::from_slice(&tokens).view([count as i64, -1]);
    let from = |start| vec![rows.narrow(1, start, rows.size()[1] - 1).contiguous()];
    Ok(Batch::new(from(0), from(1)))
}

/// All chats in one row, with no padding. The labels come with the indices of their inputs.
fn packed(chats: &Chats, positions: Range<u64>) -> Result<Batch, Failure> {
    let [mut inputs, mut labels, mut labelled, mut lengths] = [const { Vec::<i64>::new() }; 4];
    for position in positions {
        let chat = chats.read(position)?;
        for pair in chat.windows(2) {
            if pair[1].is_label() {
                labels.push(pair[1].id().into());
                labelled.push(inputs.len() as i64);
            }
            inputs.push(pair[0].id().into());
        }
        lengths.extend((chat.len() > 1).then(|| chat.len() as i64 - 1));
    }
    // Chats without a label have no tokens, but the other ranks expect a pass.
    if inputs.is_empty() {
        (inputs, lengths) = (vec![0], vec![1]);
    }
    let labels = [labels, labelled].map(|values| Tensor::from_slice(&values)).into();
    Ok(Batch { inputs: vec![Tensor::from_slice(&inputs).unsqueeze(0)], labels, lengths })
}

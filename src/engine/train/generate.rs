//! Samples text from the live model.
//!
//! One rank picks each token and tells the others, so all stop together. A stage that fails goes on
//! gathering and sends empty messages, so that training can continue afterwards.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::Trainer;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::{Cache, Run};
use crate::engine::parallel::comm::{Direction, Label};
use crate::engine::partition::layer_schedule::{LayerOp, layer_schedule};
use crate::error::Failure;
use crate::host::unix_ns;
use crate::plan::schedule::Instruction;
use crate::protocol::{Answer, Generate, Outcome, State};

impl Trainer<'_> {
    pub(super) fn generate(&mut self, request: &Generate) -> Result<Outcome> {
        self.send_status(State::Generating);
        let prompt = self.encode(request);
        // All ranks must agree on failure, since the tokenizer may be missing on one host only.
        if self.groups.world.sum(&[f64::from(prompt.is_err())])?[0] > 0.0 {
            return Ok(prompt.map(|_| Answer::default()));
        }
        let unshards = self.zero.sharded && !request.sharded;
        if unshards && let Err(refusal) = self.unshard(0)? {
            return Ok(Err(refusal));
        }
        // Sharded weights need every replica; whole ones need only the first.
        let takes_part = self.zero.sharded || self.coords.replica == 0;
        let tokens =
            if takes_part { self.continue_text(prompt?, request)? } else { Ok(Vec::new()) };
        self.groups.world.sum(&[0.0])?;
        if unshards {
            self.reshard()??;
        }
        let text = |tokens: &[i64]| {
            self.codec.as_ref().map(|codec| codec.decode(tokens)).unwrap_or_default()
        };
        Ok(tokens.map(|tokens| Answer { text: text(&tokens), tokens: Some(tokens) }))
    }

    fn encode(&mut self, request: &Generate) -> Result<Vec<i64>, Failure> {
        let Some(inputs) = &self.launch.prepared.inputs else {
            return Err(Failure::run("only the built-in language models can generate"));
        };
        let codec = match &self.codec {
            Some(codec) => codec,
            None => self.codec.insert(inputs.corpus.codec()?),
        };
        let (mut prompt, spec) = (codec.encode_prompt(&request.prompt)?, &inputs.model.spec);
        if prompt.is_empty() {
            let start = spec.end_tokens.first().filter(|_| !codec.is_bytes());
            prompt
                .push(*start.ok_or(Failure::usage(
                    "the prompt is empty; give it at least one character",
                ))?);
        }
        if prompt.len() as i64 + i64::from(request.tokens) - 1 > spec.positions {
            return Err(Failure::usage(format!(
                "the prompt's {} tokens and {} new ones exceed the model's {} positions; shorten either",
                prompt.len(),
                request.tokens,
                spec.positions
            )));
        }
        Ok(prompt)
    }

    /// Generates tokens. Only a rank that fails gets an error; the rest get the tokens so far.
    fn continue_text(
        &mut self,
        mut unseen: Vec<i64>,
        request: &Generate,
    ) -> Result<Result<Vec<i64>, Failure>> {
        let _no_grad = tch::no_grad_guard();
        tch::manual_seed(unix_ns() as i64);
        let layers = self.partition.stages[self.coords.stage as usize].clone();
        let forward = [Instruction::Forward(0)];
        let (_, layer_ops) = layer_schedule(
            &forward,
            layers,
            0..0,
            &self.zero.units,
            &self.zero.plan,
            &self.config.parallel,
        )
        .remove(0);
        let groups = self.groups.clone();
        let party = if self.zero.sharded { &groups.world } else { &groups.stages };
        let picks = groups.next.is_none() && self.coords.replica == 0;
        let (mut cache, mut tokens) = (Cache::default(), Vec::new());
        while tokens.len() < request.tokens as usize {
            let outputs = self.pass(&layer_ops, &unseen, &cache)?;
            let token = outputs.and_then(|outputs| match outputs.first().filter(|_| picks) {
                Some(logits) => caught(|| pick(logits, request.temperature)),
                None => Ok(0),
            });
            let told =
                party.sum(&[*token.as_ref().unwrap_or(&0) as f64, f64::from(token.is_err())])?;
            if let Err(error) = token {
                return Ok(Err(Failure::run(format!(
                    "generating failed on rank {}: {error:#}",
                    self.coords.rank()
                ))));
            }
            let token = told[0] as i64;
            if told[1] > 0.0 {
                break;
            }
            tokens.push(token);
            cache.tokens += std::mem::replace(&mut unseen, vec![token]).len() as i64;
            if self.ends_text(token) {
                break;
            }
        }
        Ok(Ok(tokens))
    }

    /// Runs this stage's layers on the new tokens. The inner error is the model's, and an empty
    /// output means that an earlier stage has failed.
    fn pass(
        &mut self,
        layer_ops: &[LayerOp],
        unseen: &[i64],
        cache: &Cache,
    ) -> Result<Result<Vec<Tensor>>> {
        let label = Label {
            step: self.counters.step,
            micro_batch: cache.tokens as u32,
            direction: Direction::Forward,
        };
        let mut tensors = Ok(match &self.groups.previous {
            Some(link) => link.receive(label)?.0.into_iter().flatten().collect(),
            None => vec![Tensor::from_slice(unseen).unsqueeze(0).to_device(self.hardware.device)],
        });
        for layer_op in layer_ops {
            self.zero.before(layer_op)?;
            let run = Run {
                tree: &self.partition.tree,
                weights: &self.zero,
                watcher: None,
                cache: Some(cache),
            };
            let layer = &self.partition.layers[layer_op.layer];
            tensors = tensors.and_then(|inputs| {
                if inputs.is_empty() { Ok(inputs) } else { caught(|| Ok(layer.run(&run, &inputs))) }
            });
            self.zero.after(layer_op)?;
        }
        if let Some(link) = &self.groups.next {
            link.send(
                label,
                &tensors
                    .iter()
                    .flatten()
                    .map(|tensor| Some(tensor.shallow_clone()))
                    .collect::<Vec<_>>(),
            )?;
            link.flush()?;
        }
        self.probes.recorder().restart_clock();
        Ok(tensors)
    }

    /// Whether a token ends the text. With the byte tokenizer, no token does.
    fn ends_text(&self, token: i64) -> bool {
        let listed = self
            .launch
            .prepared
            .inputs
            .iter()
            .any(|inputs| inputs.model.spec.end_tokens.contains(&token));
        listed && self.codec.as_ref().is_some_and(|codec| !codec.is_bytes())
    }
}

fn pick(logits: &Tensor, temperature: f64) -> Result<i64> {
    let logits = logits.flatten(0, -1).to_kind(Kind::Double);
    ensure!(
        logits.max().double_value(&[]).is_finite(),
        "the model's output is not finite; attach `numerics` to find out where"
    );
    let token = match temperature > 0.0 {
        true => ((&logits - logits.max()) / temperature)
            .softmax(0, Kind::Double)
            .multinomial(1, false)
            .squeeze(),
        false => logits.argmax(0, false),
    };
    Ok(token.int64_value(&[]))
}

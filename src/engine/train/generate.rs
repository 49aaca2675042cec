//! Samples text from the live model.
//!
//! One rank picks each token and tells the others, so all stop together. A stage that fails goes on
//! gathering and sends empty messages, so that training can continue afterwards.

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use super::Trainer;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::Cache;
use crate::engine::parallel::{Direction, Label};
use crate::engine::partition::{LayerOp, layer_schedule};
use crate::error::{Failure, recoverable};
use crate::host::unix_ns;
use crate::plan::schedule::Instruction;
use crate::protocol::{Answer, Generate, State};

impl Trainer<'_> {
    pub(super) fn generate(&mut self, request: &Generate) -> Result<Answer> {
        self.send_status(State::Generating);
        let prompt = self.encode(request);
        // All ranks must agree on failure, since the tokenizer may be missing on one host only.
        if self.groups.world.sum(&[f64::from(prompt.is_err())])?[0] > 0.0 {
            return Ok(prompt.map(|_| Answer::default())?);
        }
        let unshards = self.zero.sharded && !request.sharded;
        if unshards {
            self.unshard(0)?;
        }
        // Sharded weights need every replica; whole ones need only the first.
        let takes_part = self.zero.sharded || self.grid.replica == 0;
        let tokens = if takes_part { self.continue_text(prompt?, request) } else { Ok(Vec::new()) };
        let tokens = recoverable(tokens)?;
        self.groups.world.sum(&[0.0])?;
        if unshards {
            self.reshard()?;
        }
        let tokens = tokens?;
        let text = self.codec.as_ref().map(|codec| codec.decode(&tokens)).unwrap_or_default();
        Ok(Answer { text, tokens: Some(tokens) })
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
            let problem = "the prompt is empty; give it at least one character";
            prompt.push(*start.ok_or(Failure::usage(problem))?);
        }
        let (given, new, most) = (prompt.len() as i64, i64::from(request.tokens), spec.positions);
        if given + new - 1 > most {
            return Err(Failure::usage(format!(
                "the prompt's {given} tokens and {new} new ones exceed the model's {most} \
                 positions; shorten either"
            )));
        }
        Ok(prompt)
    }

    /// Generates tokens. Only a rank that fails gets a `Failure`; the rest get the tokens so far.
    fn continue_text(&mut self, mut unseen: Vec<i64>, request: &Generate) -> Result<Vec<i64>> {
        let _no_grad = tch::no_grad_guard();
        tch::manual_seed(unix_ns() as i64);
        let layers = self.partition.stages[self.grid.stage as usize].clone();
        let (units, plan, parallel) = (&self.zero.units, &self.zero.plan, &self.config.parallel);
        let forward = [Instruction::Forward(0)];
        let (_, layer_ops) =
            layer_schedule(&forward, layers, 0..0, units, plan, parallel).remove(0);
        // With the byte tokenizer, no token ends the text.
        let has_end = self.codec.as_ref().is_some_and(|codec| !codec.is_bytes());
        let inputs = self.launch.prepared.inputs.as_ref().filter(|_| has_end);
        let groups = self.groups.clone();
        let party = if self.zero.sharded { &groups.world } else { &groups.stages };
        let picks = groups.next.is_none() && self.grid.replica == 0;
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
                let rank = self.grid.rank();
                bail!(Failure::run(format!("generating failed on rank {rank}: {error:#}")));
            }
            let token = told[0] as i64;
            if told[1] > 0.0 {
                break;
            }
            tokens.push(token);
            cache.tokens += std::mem::replace(&mut unseen, vec![token]).len() as i64;
            if inputs.is_some_and(|inputs| inputs.model.spec.end_tokens.contains(&token)) {
                break;
            }
        }
        Ok(tokens)
    }

    /// Runs this stage's layers on the new tokens. The inner error is the model's, and an empty
    /// output means that an earlier stage has failed.
    fn pass(
        &mut self,
        layer_ops: &[LayerOp],
        unseen: &[i64],
        cache: &Cache,
    ) -> Result<Result<Vec<Tensor>>> {
        let (step, micro_batch) = (self.counters.step, cache.tokens as u32);
        let label = Label { step, micro_batch, direction: Direction::Forward };
        let mut tensors = Ok(match &self.groups.previous {
            Some(link) => link.receive(label)?.0.into_iter().flatten().collect(),
            None => vec![Tensor::from_slice(unseen).unsqueeze(0).to_device(self.hardware.device)],
        });
        for layer_op in layer_ops {
            self.zero.before(layer_op)?;
            let run = |inputs| {
                self.partition.run_layer(layer_op.layer, inputs, &self.zero, None, Some(cache))
            };
            if let Ok(inputs) = &tensors
                && !inputs.is_empty()
            {
                tensors = caught(|| Ok(run(inputs)));
            }
            self.zero.after(layer_op)?;
        }
        if let Some(link) = &self.groups.next {
            let slots = tensors.iter().flatten().map(|tensor| Some(tensor.shallow_clone()));
            link.send(label, &slots.collect::<Vec<_>>())?;
            link.flush()?;
        }
        self.probes.recorder().restart_clock();
        Ok(tensors)
    }
}

fn pick(logits: &Tensor, temperature: f64) -> Result<i64> {
    let logits = logits.flatten(0, -1).to_kind(Kind::Double);
    ensure!(
        logits.max().double_value(&[]).is_finite(),
        "the model's output is not finite; attach `numerics` to find out where"
    );
    if temperature <= 0.0 {
        return Ok(logits.argmax(0, false).int64_value(&[]));
    }
    let shares = ((&logits - logits.max()) / temperature).softmax(0, Kind::Double);
    Ok(shares.multinomial(1, false).int64_value(&[0]))
}

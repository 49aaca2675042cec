//! Samples text from the live model.
//!
//! One rank picks each token and tells the others, so all stop together. A stage that fails goes on
//! gathering and sends empty messages, so that training can continue afterwards.

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use super::Trainer;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::{Cache, Mode, Pass};
use crate::error::{Failure, recoverable};
use crate::host::unix_ns;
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
        let (text, spec) = (&request.prompt, &inputs.model.spec);
        let mut prompt = if request.chat {
            inputs.corpus.chat_prompt(text)?
        } else {
            codec.encode_prompt(text)?
        };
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
        let layer_ops = self.forward_schedule();
        // With the byte tokenizer, no token ends the text.
        let has_end = self.codec.as_ref().is_some_and(|codec| !codec.is_bytes());
        let inputs = self.launch.prepared.inputs.as_ref().filter(|_| has_end);
        let groups = self.groups.clone();
        let party = if self.zero.sharded { &groups.world } else { &groups.stages };
        let picks = groups.next.is_none() && self.grid.replica == 0;
        let (mut cache, mut tokens) = (Cache::default(), Vec::new());
        while tokens.len() < request.tokens as usize {
            let ids = Tensor::from_slice(&unseen).unsqueeze(0).to_device(self.hardware.device);
            let pass = Pass { mode: Mode::Generating(&cache), labels: &[], lengths: &[] };
            let outputs =
                self.forward_only(&layer_ops, cache.tokens as u32, Ok(vec![ids]), pass)?;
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

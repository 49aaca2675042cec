//! Gradients are not cleared between updates, so each update uses the sum of all earlier ones.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::error;
use crate::protocol::{Fact, Finding, Frame};

type Symptom<'a> = (u32, u64, u64, Option<&'a Frame>);

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Symptom<'a>> {
    evidence.facts.iter().find_map(|&(rank, fact)| match fact {
        Fact::StaleGradients { step, updates, source } => {
            Some((rank, *step, *updates, source.as_ref()))
        }
        _ => None,
    })
}

pub fn describe((rank, step, updates, source): Symptom, _: &Evidence) -> Finding {
    let message = format!(
        "Gradients were not cleared before any of {updates} updates in a row, from step {step} on, \
         so each update also applies all earlier gradients."
    );
    let remedy = "Call optimizer.zero_grad() after this update.";
    Finding { rank: Some(rank), step: Some(step), ..error(message, remedy) }.at(source)
}

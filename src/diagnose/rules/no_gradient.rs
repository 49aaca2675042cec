//! Trainable parameters that no gradient reaches.

use super::{Evidence, Finding, finding};
use crate::protocol::{Fact, IdleModule};

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (&'a IdleModule, usize)> {
    evidence.facts.iter().flat_map(|&(_, fact)| match fact {
        Fact::IdleParameters { tensors, modules } => {
            modules.iter().map(|it| (it, *tensors)).collect()
        }
        _ => Vec::new(),
    })
}

pub fn describe((idle, tensors): (&IdleModule, usize), _: &Evidence) -> Finding {
    let (names, steps) = (idle.parameters.join(", "), idle.steps);
    let message = format!(
        "No gradient has reached {names} for {steps} steps or more, though trainable ({tensors} \
         such tensors in all)."
    );
    let remedy = "Make the loss depend on it, or list it in model.freeze.";
    Finding { module: Some(idle.module.clone()), ..finding(message, remedy) }
}

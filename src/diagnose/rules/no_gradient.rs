//! Trainable parameters that no gradient reaches.

use std::collections::BTreeSet;

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{error, parameter_list};
use crate::protocol::{Fact, Finding, IdleModule};
use crate::text::counted;

/// Replicas run the same code, so the first rank that reports a module stands for all.
pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (u32, &'a IdleModule, usize)> {
    let all = evidence.facts.iter().flat_map(|&(rank, fact)| match fact {
        Fact::IdleParameters { tensors, modules } => {
            modules.iter().map(|it| (rank, it, *tensors)).collect()
        }
        _ => Vec::new(),
    });
    let mut seen = BTreeSet::new();
    all.filter(move |(_, idle, _)| seen.insert(&idle.module))
}

pub fn describe((rank, idle, tensors): (u32, &IdleModule, usize), evidence: &Evidence) -> Finding {
    let (names, steps) = (parameter_list(idle), idle.steps);
    let message = format!(
        "No gradient has reached {names} for {steps} steps or more, though trainable ({} in all).",
        counted(tensors, "such tensor")
    );
    let remedy = evidence.remedy(
        "Make the loss depend on it, or list it in model.freeze.",
        "Look for a detach() or no_grad() between it and the loss, or freeze it if it is unused.",
    );
    Finding { module: Some(idle.module.clone()), rank: Some(rank), ..error(message, remedy) }
}

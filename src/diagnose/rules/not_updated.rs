//! Parameters get gradients, but no optimizer updates them.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{error, parameter_list};
use crate::protocol::{Fact, Finding, IdleModule};

/// Replicas run the same code, so the first rank that reports any stands for all.
pub fn check<'a>(evidence: &Evidence<'a>) -> Vec<(u32, &'a IdleModule)> {
    let found = evidence.facts.iter().find_map(|&(rank, fact)| match fact {
        Fact::UnoptimizedParameters { modules, .. } if !modules.is_empty() => {
            Some(modules.iter().map(|it| (rank, it)).collect())
        }
        _ => None,
    });
    found.unwrap_or_default()
}

pub fn describe((rank, idle): (u32, &IdleModule), _: &Evidence) -> Finding {
    let message = format!(
        "Gradients reach {}, but no optimizer holds them, and they have not changed in {} steps.",
        parameter_list(idle),
        idle.steps
    );
    let remedy = "Make the optimizer once the model is complete, or freeze them with \
                  requires_grad_(False).";
    Finding { module: Some(idle.module.clone()), rank: Some(rank), ..error(message, remedy) }
}

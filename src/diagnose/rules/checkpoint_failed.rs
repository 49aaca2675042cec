//! The last checkpoint could not be written.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::protocol::{Fact, Finding};

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(u64, &'a str)> {
    evidence.facts.iter().find_map(|&(_, fact)| match fact {
        Fact::Checkpoint { step, error } => Some((*step, error.as_deref()?)),
        _ => None,
    })
}

pub fn describe((step, error): (u64, &str), _: &Evidence) -> Finding {
    let message = format!("Step {step} was not saved: {error}. The earlier checkpoints are whole.");
    finding(message, "Make room, then ask for a `checkpoint`.")
}

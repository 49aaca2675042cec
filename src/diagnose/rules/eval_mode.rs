//! Dropout or batch norm is trained in evaluation mode.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_module};
use crate::protocol::{Finding, TrainedInEvalMode};
use crate::text::counted;

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(u32, &'a TrainedInEvalMode)> {
    evidence.facts.iter().find_map(|&(rank, fact)| Some((rank, fact.try_as_eval_mode_ref()?)))
}

pub fn describe((rank, it): (u32, &TrainedInEvalMode), _: &Evidence) -> Finding {
    let set_at = it.source.as_ref().map(|line| format!(", as set at {}", line.short()));
    let message = format!(
        "Since step {}, {} has been trained in evaluation mode{}. That turns off dropout or fixes \
         batch norm in {}, such as `{}`.",
        it.step,
        quote_module(&it.module),
        set_at.unwrap_or_default(),
        counted(it.layers as usize, "layer"),
        it.first_layer
    );
    let (module, step) = (Some(it.module.clone()), Some(it.step));
    let finding = finding(message, "Call .train() on it after the evaluation.");
    Finding { module, rank: Some(rank), step, ..finding }.at(it.source.as_ref())
}

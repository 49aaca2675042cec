//! A loss or a gradient that is NaN or infinite.

use super::{Evidence, Finding, finding};
use crate::protocol::{Fact, NonFiniteOrigin};

const LOWER: &str = "Lower optimizer.lr or raise optimizer.warmup_steps";
const CHECK_DATA: &str = "Check the data source.";

pub enum Symptom<'a> {
    NoLabel,
    Overflow,
    Origin(&'a NonFiniteOrigin),
    Loss(f64, Option<&'a str>),
}

/// Returns each symptom with its rank and step.
pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (u32, u64, Symptom<'a>)> {
    evidence.facts.iter().filter_map(|&(rank, fact)| match fact {
        Fact::SkippedStep { step, has_labels, origin } => {
            let unplaced = if *has_labels { Symptom::Overflow } else { Symptom::NoLabel };
            Some((rank, *step, origin.as_ref().map_or(unplaced, Symptom::Origin)))
        }
        Fact::NonFiniteLoss { step, loss, module } => {
            Some((rank, *step, Symptom::Loss(loss.0, module.as_deref())))
        }
        _ => None,
    })
}

pub fn describe((rank, step, symptom): (u32, u64, Symptom), _: &Evidence) -> Finding {
    let skipped = |why: &str| format!("Step {step} was skipped: {why}.");
    match symptom {
        Symptom::NoLabel => finding(skipped("it has no label to learn from"), CHECK_DATA),
        Symptom::Overflow => finding(
            skipped("every pass is finite, but the sum of the gradients or their norm overflows"),
            format!("{LOWER}."),
        ),
        Symptom::Origin(NonFiniteOrigin { module, backward, micro_batch }) => {
            let pass = if *backward { "backward" } else { "forward" };
            let (place, remedy) = match module.as_deref() {
                None => ("the data".into(), CHECK_DATA.into()),
                Some("") => (
                    format!("the {pass} pass of the root module or the loss"),
                    format!("{LOWER}, and check the labels."),
                ),
                Some(path) => (
                    format!("the {pass} pass of {path}"),
                    format!(
                        "Attach `numerics` to {path} to see its inputs and weights grow. {LOWER}."
                    ),
                ),
            };
            let message = skipped(&format!(
                "the first non-finite value came from {place}, on rank {rank}, in micro-batch \
                 {micro_batch}"
            ));
            Finding { module: module.clone(), rank: Some(rank), ..finding(message, remedy) }
        }
        Symptom::Loss(loss, module) => {
            let loss = loss.to_string().replace("inf", "Infinity");
            let mut message = format!("the loss of step {step} is {loss}");
            let mut remedy = "attach `numerics` to see where";
            if let Some(module) = module.map(|it| if it.is_empty() { "the model" } else { it }) {
                message += &format!("; the first non-finite output is that of `{module}`");
                remedy = "look at that module's inputs and weights, or lower the learning rate";
            }
            Finding { module: module.map(Into::into), rank: Some(rank), ..finding(message, remedy) }
        }
    }
}

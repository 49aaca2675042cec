//! A loss or a gradient that is NaN or infinite.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_module};
use crate::protocol::{
    Fact, Finding, NonFinite, NonFiniteOrigin, NonFinitePlace as Place, Severity,
};

const LOWER: &str = "Lower optimizer.lr or raise optimizer.warmup_steps";
const CHECK_DATA: &str = "Check the data source.";

pub enum Symptom<'a> {
    NoLabel,
    Overflow,
    Origin(&'a NonFiniteOrigin),
    Loss(f64, Option<&'a str>),
    InJob(&'a NonFinite),
}

/// Returns each symptom with its rank and step.
pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (u32, u64, Symptom<'a>)> {
    let in_jobs = evidence
        .facts
        .iter()
        .filter_map(|&(rank, fact)| Some((rank, fact.try_as_non_finite_ref()?)));
    // Averaging spreads one rank's non-finite gradients to all, so only the origin is named.
    let first = in_jobs.min_by_key(|(_, it)| (it.step, it.place, it.module.is_none()));
    let others = evidence.facts.iter().filter_map(|&(rank, fact)| match fact {
        Fact::SkippedStep { step, has_labels, origin } => {
            let unplaced = if *has_labels { Symptom::Overflow } else { Symptom::NoLabel };
            Some((rank, *step, origin.as_ref().map_or(unplaced, Symptom::Origin)))
        }
        Fact::NonFiniteLoss { step, loss, module } => {
            Some((rank, *step, Symptom::Loss(loss.0, module.as_deref())))
        }
        _ => None,
    });
    others.chain(first.map(|(rank, it)| (rank, it.step, Symptom::InJob(it))))
}

pub fn describe((rank, step, symptom): (u32, u64, Symptom), _: &Evidence) -> Finding {
    let skipped = |why: &str| format!("Step {step} was skipped: {why}.");
    let finding = match symptom {
        Symptom::InJob(it) => Finding { rank: Some(rank), ..in_job(rank, it) },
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
    };
    Finding { severity: Severity::Error, step: Some(step), ..finding }
}

fn in_job(rank: u32, it: &NonFinite) -> Finding {
    let NonFinite { step, place, module, operation, last_reached, .. } = it;
    let symptom = match it.loss {
        Some(loss) => {
            format!("rank {rank}'s loss is {}", loss.0.to_string().replace("inf", "Infinity"))
        }
        None => format!("rank {rank}'s loss is finite, but its gradients are not"),
    };
    let by = operation.as_ref().map_or(String::new(), |name| format!(", by `{name}`"));
    let guard = "Keep that operation's input within its range, as with clamp() or an epsilon, or \
                 lower the learning rate if the values there have been growing.";
    let watching = "Every module is now watched for 200 steps, in case it happens again; \
                    `numerics` shows which values are growing.";
    let (origin, remedy) = match (place, module.as_deref().map(quote_module)) {
        (Place::Input, _) => (
            "The model's input was not finite already".into(),
            "Check that batch, and how it is normalised.",
        ),
        (Place::Loss, _) => (
            "Checked module by module, the forward pass was finite, so it began in the loss".into(),
            "Check the labels, and the loss for a logarithm of 0 or a mean over nothing.",
        ),
        (Place::Weights, module) => (
            format!(
                "The weights of {} were not finite before the forward pass",
                module.unwrap_or("a module".into())
            ),
            "Check how they were loaded or last updated, and the optimizer's epsilon.",
        ),
        (_, Some(module)) => {
            let pass = if *place == Place::Forward { "forward" } else { "backward" };
            let when = it
                .located_in_step
                .filter(|it| it != step)
                .map(|it| format!("When it happened again in step {it}, the"));
            let when = when.unwrap_or("The".into());
            (format!("{when} first such value was made in the {pass} pass of {module}{by}"), guard)
        }
        (Place::Forward, None) if it.source.is_some() => (
            "It began in the forward pass, between modules and before this line's call".into(),
            "Look at how that call's input is computed.",
        ),
        (Place::Forward, None) => ("It began in the forward pass or the loss".into(), watching),
        (Place::Backward, None) => {
            let after =
                last_reached.as_deref().map(|it| format!(", in or after {}", quote_module(it)));
            (format!("It began in the backward pass{}", after.unwrap_or_default()), watching)
        }
    };
    let finding = finding(format!("In step {step}, {symptom}. {origin}."), remedy);
    Finding { module: module.clone(), ..finding }.at(it.source.as_ref())
}

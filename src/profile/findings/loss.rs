//! A loss far above those just before it.

use super::{Evidence, Rule, Verdict};
use crate::profile::stats;

pub const SPIKE: Rule = Rule { kind: "loss_spike", check: spike };

/// How many steps before one say what is usual for it: at least, and at most.
const FEWEST_BEFORE: usize = 20;
const MOST_BEFORE: usize = 50;

fn spike(evidence: &Evidence) -> Option<Verdict> {
    let known = evidence.profile.steps().iter().filter_map(|step| Some((step, step.loss?.0)));
    let (steps, losses): (Vec<_>, Vec<_>) = known.filter(|(_, loss)| loss.is_finite()).unzip();
    // Near zero a loss jumps by large factors that mean nothing beside where it started.
    let start = evidence.profile.series.history.iter().find_map(|bucket| bucket.loss)?.max.0;
    let (place, usual) = (FEWEST_BEFORE..losses.len()).rev().find_map(|place| {
        let (before, loss) = (&losses[place.saturating_sub(MOST_BEFORE)..place], losses[place]);
        if before.iter().any(|&earlier| earlier >= loss) {
            return None;
        }
        let (usual, spread) = stats::robust(before)?;
        let margin = (8.0 * spread).max(0.2 * usual.abs()).max(0.1 * start.abs());
        (loss > usual + margin).then_some((place, usual))
    })?;
    let (step, loss, now) = (steps[place].step, losses[place], losses[losses.len() - 1]);
    let mut message = format!("The loss jumped to {loss:.3} at step {step}, from about {usual:.3}");
    if let Some(norm) = steps[place].grad_norm {
        message += &format!(", with a gradient norm of {:.3}", norm.0);
    }
    let recovered = now - usual < 0.25 * (loss - usual);
    message += if recovered { ". It has come down again." } else { ". It is still high." };
    Some(Verdict {
        message,
        remedy: evidence.remedy(
            "Lower optimizer.lr or train.clip, raise optimizer.warmup_steps, or look at that \
             step's data.",
            "Lower the learning rate, clip gradients, or look at that step's data.",
        ),
        ..Verdict::default()
    })
}

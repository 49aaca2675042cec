//! A loss far above those just before it.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::profile::stats;
use crate::protocol::{Finding, Step};

/// The least and the most earlier steps from which a step's usual loss is taken.
const FEWEST_BEFORE: usize = 20;
const MOST_BEFORE: usize = 50;
/// The first loss that is seen of a joined or resumed run may be near zero already.
const LEAST_RISE: f64 = 1e-3;

/// The step, its loss, the usual loss, and whether the loss has come down since.
type Spike<'a> = (&'a Step, f64, f64, bool);

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Spike<'a>> {
    let known = evidence.profile.series.steps.iter().filter_map(|step| Some((step, step.loss?.0)));
    let (steps, losses): (Vec<_>, Vec<_>) = known.filter(|(_, loss)| loss.is_finite()).unzip();
    // Near zero a loss jumps by large factors, which mean nothing beside the run's first loss.
    let start = evidence.profile.series.history.iter().find_map(|bucket| bucket.loss)?.max.0;
    (FEWEST_BEFORE..losses.len()).rev().find_map(|place| {
        let (before, loss) = (&losses[place.saturating_sub(MOST_BEFORE)..place], losses[place]);
        if before.iter().any(|&earlier| earlier >= loss) {
            return None;
        }
        let (usual, spread) = stats::robust(before)?;
        let margin = (8.0 * spread).max(0.2 * usual.abs()).max(0.1 * start.abs()).max(LEAST_RISE);
        let recovered = losses.last()? - usual < 0.25 * (loss - usual);
        (loss > usual + margin).then_some((steps[place], loss, usual, recovered))
    })
}

pub fn describe((spike, loss, usual, recovered): Spike, evidence: &Evidence) -> Finding {
    let step = spike.step;
    let mut message = format!("The loss jumped to {loss:.3} at step {step}, from about {usual:.3}");
    if let Some(norm) = spike.grad_norm {
        message += &format!(", with a gradient norm of {:.3}", norm.0);
    }
    message += if recovered { ". It has come down again." } else { ". It is still high." };
    let engine = "Lower optimizer.lr or train.clip, raise optimizer.warmup_steps, or look at that \
                  step's data.";
    let python = "Lower the learning rate, clip gradients, or look at that step's data.";
    finding(message, evidence.remedy(engine, python))
}

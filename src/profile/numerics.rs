//! The numerics of a module over several ranks.

use crate::protocol::{Distribution, Numerics, Real};

/// Ranks come in order of stage. A module's output is that of its last stage, so a new stage
/// replaces the distributions; its parameters lie on all of them, so the norms always add.
pub fn add(sum: &mut Numerics, term: &Numerics, new_stage: bool) {
    for (sum, term) in [(&mut sum.output, &term.output), (&mut sum.gradient, &term.gradient)] {
        match (sum.as_mut().filter(|_| !new_stage), term) {
            (Some(sum), Some(term)) => pool(sum, term),
            (Some(_), None) => {}
            (None, _) => sum.clone_from(term),
        }
    }
    for (sum, term) in [
        (&mut sum.grad_norm, term.grad_norm),
        (&mut sum.weight_norm, term.weight_norm),
        (&mut sum.update_norm, term.update_norm),
    ] {
        *sum = sum.iter().copied().chain(term).reduce(|a, b| Real(a.0.hypot(b.0)));
    }
}

fn pool(sum: &mut Distribution, term: &Distribution) {
    let finite = |part: &Distribution| part.count.saturating_sub(part.non_finite) as f64;
    let (old, new) = (finite(sum), finite(term));
    if old == 0.0 {
        (sum.mean, sum.std, sum.max_abs) = (term.mean, term.std, term.max_abs);
    } else if new > 0.0 {
        let (weight, shift) = (new / (old + new), term.mean.0 - sum.mean.0);
        let within = (1.0 - weight) * sum.std.0.powi(2) + weight * term.std.0.powi(2);
        sum.std = Real((within + weight * (1.0 - weight) * shift.powi(2)).sqrt());
        sum.mean = Real(sum.mean.0 + weight * shift);
        sum.max_abs = Real(sum.max_abs.0.max(term.max_abs.0));
    }
    sum.count = sum.count.saturating_add(term.count);
    sum.zeros = sum.zeros.saturating_add(term.zeros);
    sum.non_finite = sum.non_finite.saturating_add(term.non_finite);
    sum.histogram.resize(sum.histogram.len().max(term.histogram.len()), 0);
    for (bin, count) in sum.histogram.iter_mut().zip(&term.histogram) {
        *bin = bin.saturating_add(*count);
    }
}

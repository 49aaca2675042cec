//! The completed steps: the latest in full, the whole run thinned.

use std::collections::VecDeque;

use super::{Bucket, Range, stats};
use crate::protocol::{Real, Step};

const STEPS: usize = 1000;
const BUCKETS: usize = 512;

#[derive(Clone, Default)]
pub struct Series {
    pub steps: VecDeque<Step>,
    /// All but the last hold as many steps as the first.
    pub history: Vec<Bucket>,
}

impl Series {
    pub fn push(&mut self, step: Step) {
        let bucket = bucket_of(&step);
        let width = self.history.first().map_or(0, |first| first.steps);
        match self.history.last_mut() {
            Some(last) if last.steps < width => *last = joined(last, &bucket),
            _ => {
                if self.history.len() >= BUCKETS {
                    let pairs = self.history.chunks_exact(2);
                    self.history = pairs.map(|pair| joined(&pair[0], &pair[1])).collect();
                }
                self.history.push(bucket);
            }
        }
        push_bounded(&mut self.steps, step, STEPS);
    }
}

pub fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    queue.drain(..(queue.len() + 1).saturating_sub(limit));
    queue.push_back(item);
}

/// Takes from a higher rank's account of a step what lower ranks did not know.
pub fn fill_in(step: &mut Step, other: &Step) {
    step.loss = step.loss.or(other.loss);
    step.grad_norm = step.grad_norm.or(other.grad_norm);
    step.lr = step.lr.or(other.lr);
    step.samples = step.samples.or(other.samples);
    step.tokens = step.tokens.or(other.tokens);
    step.skipped |= other.skipped;
}

/// A Python job's rank knows only its own samples, tokens and loss. `losses` counts those so far.
pub fn add_share(step: &mut Step, losses: &mut u32, share: &Step) {
    step.samples = stats::add(step.samples, share.samples);
    step.tokens = stats::add(step.tokens, share.tokens);
    if let Some(Real(loss)) = share.loss {
        let sum = step.loss.map_or(0.0, |mean| mean.0) * f64::from(*losses) + loss;
        *losses += 1;
        step.loss = Some(Real(sum / f64::from(*losses)));
    }
}

fn bucket_of(step: &Step) -> Bucket {
    let point = |value: Option<Real>| {
        let value = value.filter(|value| value.0.is_finite())?;
        Some(Range { min: value, mean: value, max: value, count: 1 })
    };
    let rate = step.tokens.and_then(|n| stats::ratio(n as f64 * 1e9, step.time_ns as f64));
    Bucket {
        first_step: step.step,
        steps: 1,
        skipped: step.skipped.into(),
        loss: point(step.loss),
        grad_norm: point(step.grad_norm),
        lr: point(step.lr),
        tokens_per_s: point(rate.map(Real)),
        time_ns: point(Some(Real(step.time_ns as f64))),
    }
}

fn joined(early: &Bucket, late: &Bucket) -> Bucket {
    Bucket {
        first_step: early.first_step,
        steps: early.steps.saturating_add(late.steps),
        skipped: early.skipped.saturating_add(late.skipped),
        loss: spanning(early.loss, late.loss),
        grad_norm: spanning(early.grad_norm, late.grad_norm),
        lr: spanning(early.lr, late.lr),
        tokens_per_s: spanning(early.tokens_per_s, late.tokens_per_s),
        time_ns: spanning(early.time_ns, late.time_ns),
    }
}

fn spanning(a: Option<Range>, b: Option<Range>) -> Option<Range> {
    a.into_iter().chain(b).reduce(|a, b| {
        let count = a.count.saturating_add(b.count);
        let weight = b.count as f64 / count.max(1) as f64;
        Range {
            min: Real(a.min.0.min(b.min.0)),
            mean: Real(a.mean.0 + (b.mean.0 - a.mean.0) * weight),
            max: Real(a.max.0.max(b.max.0)),
            count,
        }
    })
}

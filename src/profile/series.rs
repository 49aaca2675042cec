//! The completed steps: the latest in full, and the whole run in buckets.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::limits::MOST_PARAMETER_GROUPS;
use super::{Bucket, Range, Totals, stats};
use crate::protocol::{Phase, RankCoords, Real, Step};

const STEPS: usize = 1000;
const BUCKETS: usize = 512;

#[derive(Clone, Default)]
pub struct Series {
    /// The last 1,000 completed steps, oldest first.
    pub steps: VecDeque<Step>,
    /// The whole run in buckets. All but the last bucket hold the same number of steps.
    pub history: Vec<Bucket>,
    /// The steps of the present setup that have left `steps`.
    pub evicted: Totals,
    /// The time of all steps so far, by phase.
    pub spent: BTreeMap<Phase, u64>,
}

impl Series {
    pub fn push(&mut self, step: Step, end_of_warm_up: u64) {
        let undivided = step.phases.is_empty().then_some((&Phase::Other, &step.time_ns));
        for (&phase, &time_ns) in step.phases.iter().chain(undivided) {
            let sum = self.spent.entry(phase).or_default();
            *sum = sum.saturating_add(time_ns);
        }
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
        self.steps.push_back(step);
        let surplus = self.steps.drain(..self.steps.len().saturating_sub(STEPS));
        surplus
            .filter(|step| step.step > end_of_warm_up)
            .for_each(|step| self.evicted.add(&step.without_overhead()));
    }
}

pub fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    queue.drain(..(queue.len() + 1).saturating_sub(limit));
    queue.push_back(item);
}

/// One step from the reports of its ranks, lowest first. With `partial`, as in a Python job, each
/// rank knows only its own samples, tokens and loss, and ranks that share them count once.
pub fn merge(ranks: &[(RankCoords, Step)], partial: bool) -> Step {
    let reports: Vec<_> = ranks.iter().map(|(_, report)| report).collect();
    let [samples, tokens] = [RankCoords::samples, RankCoords::tokens]
        .map(|share| move |coords| if partial { share(coords) } else { RankCoords::default() });
    let losses = once_each(ranks, tokens, |report| Some(report.loss?.0));
    let lrs = reports.iter().find(|report| report.lr.is_some()).map_or(&[][..], |it| &it.lrs);
    let mut step = Step {
        step: reports[0].step,
        loss: (!losses.is_empty()).then(|| Real(losses.iter().sum::<f64>() / losses.len() as f64)),
        grad_norm: reports.iter().find_map(|report| report.grad_norm),
        lr: reports.iter().find_map(|report| report.lr),
        lrs: lrs.iter().take(MOST_PARAMETER_GROUPS).copied().collect(),
        epoch: reports[0].epoch,
        skipped: reports.iter().any(|report| report.skipped),
        time_ns: reports[0].time_ns,
        samples: whole_sum(ranks, samples, |it| it.samples),
        tokens: whole_sum(ranks, tokens, |it| it.tokens),
        padding: once_each(ranks, tokens, |it| it.padding).into_iter().reduce(u64::saturating_add),
        ..Step::default()
    };
    step.padding.take_if(|_| step.tokens.is_none());
    if reports.iter().all(|report| !report.phases.is_empty()) {
        average_times(&mut step, &reports);
    }
    step
}

/// The sum over the shares of the batch, unless one of them is unknown.
fn whole_sum(
    ranks: &[(RankCoords, Step)],
    share: impl Fn(RankCoords) -> RankCoords,
    figure: fn(&Step) -> Option<u64>,
) -> Option<u64> {
    let terms = once_each(ranks, &share, figure);
    let is_whole = terms.len() == once_each(ranks, &share, |_| Some(())).len();
    terms.into_iter().reduce(u64::saturating_add).filter(|_| is_whole)
}

/// A figure for each share of the batch, from the lowest rank that has the share and the figure.
fn once_each<T>(
    ranks: &[(RankCoords, Step)],
    share: impl Fn(RankCoords) -> RankCoords,
    figure: fn(&Step) -> Option<T>,
) -> Vec<T> {
    let mut seen = HashSet::new();
    ranks
        .iter()
        .filter_map(|(at, report)| figure(report).filter(|_| seen.insert(share(*at))))
        .collect()
}

fn average_times(step: &mut Step, reports: &[&Step]) {
    let mean = |figure: &dyn Fn(&Step) -> u64| {
        reports.iter().copied().map(figure).fold(0, u64::saturating_add) / reports.len() as u64
    };
    step.time_ns = mean(&|report| report.time_ns);
    if reports.iter().any(|report| report.overhead_ns.is_some()) {
        step.overhead_ns = Some(mean(&|report| report.overhead_ns.unwrap_or(0)));
    }
    let mut rest = step.time_ns;
    for phase in Phase::ALL {
        if reports.iter().any(|report| report.phases.contains_key(&phase)) {
            let time_ns = mean(&|report| report.phases.get(&phase).copied().unwrap_or(0));
            step.phases.insert(phase, time_ns);
            rest = rest.saturating_sub(time_ns);
        }
    }
    // Each mean was rounded down, so the remainder goes to `Other`.
    if rest > 0 {
        *step.phases.entry(Phase::Other).or_default() += rest;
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

//! How two runs' losses compare, over the steps that both have.

use std::collections::BTreeMap;

use crate::export::grid::{cells, grid};
use crate::profile::Snapshot;
use crate::units;

/// The last losses are averaged over this many steps, since a single one is mostly noise.
const STEPS_AVERAGED: usize = 20;
const METRICS_SHOWN: usize = 12;

pub fn compare(before: &Snapshot, after: &Snapshot) -> Option<String> {
    let of_steps =
        |side: &Snapshot| side.steps.iter().filter_map(|it| Some((it.step, it.loss?.0))).collect();
    let mut shared = in_both(&of_steps(before), &of_steps(after));
    let mut remark = None;
    if let (Some(first), Some(last)) = (shared.first(), shared.last()) {
        let differs = |(_, a, b): &&(u64, f64, f64)| a != b && !(a.is_nan() && b.is_nan());
        remark = Some(match shared.iter().find(differs) {
            None => format!("The losses are identical in steps {}–{}.\n", first.0, last.0),
            Some((step, ..)) if *step == first.0 => {
                format!("The losses differ from step {step}, the first that both have.\n")
            }
            Some((step, a, b)) => format!(
                "The losses first differ in step {step}: {} and {}.\n",
                *a as f32, *b as f32
            ),
        });
    }
    let mut rows =
        Vec::from_iter(row("loss", shared.split_off(shared.len().saturating_sub(STEPS_AVERAGED))));
    if rows.is_empty() {
        rows.extend(of_history(before, after));
    }
    let logged = before.metrics.iter().filter_map(|(name, old)| {
        let [a, b] = [old, after.metrics.get(name)?]
            .map(|it| it.iter().map(|it| (it.step, it.value.0)).collect());
        row(name, Vec::from_iter(in_both(&a, &b).pop()))
    });
    rows.extend(logged.take(METRICS_SHOWN));
    rows.first()?;
    rows.insert(0, cells(["", "STEPS", "A", "B", "CHANGE"]));
    Some(grid("lrrrr", &rows) + &remark.unwrap_or_default())
}

fn in_both(a: &BTreeMap<u64, f64>, b: &BTreeMap<u64, f64>) -> Vec<(u64, f64, f64)> {
    a.iter().filter_map(|(&step, &a)| Some((step, a, *b.get(&step)?))).collect()
}

fn row(name: &str, shared: Vec<(u64, f64, f64)>) -> Option<Vec<String>> {
    let count = shared.len() as f64;
    let means = shared.iter().fold([0.0; 2], |[a, b], it| [a + it.1 / count, b + it.2 / count]);
    Some(figures(name, shared.first()?.0, shared.last()?.0, means))
}

fn figures(name: &str, first: u64, last: u64, [a, b]: [f64; 2]) -> Vec<String> {
    let steps = if first == last { first.to_string() } else { format!("{first}–{last}") };
    let change = format!("{}{}", if b >= a { "+" } else { "" }, units::real(b - a));
    cells([name, &steps, &units::real(a), &units::real(b), &change])
}

/// Where one run went on far longer, its bucket of steps is set against the other's same steps.
fn of_history(before: &Snapshot, after: &Snapshot) -> Option<Vec<String>> {
    let (short, long) = if before.step < after.step { (before, after) } else { (after, before) };
    let bucket =
        long.history.iter().rfind(|it| it.first_step.saturating_add(it.steps) <= short.step + 1)?;
    let steps = bucket.first_step..bucket.first_step + bucket.steps;
    let losses = short.steps.iter().filter(|it| steps.contains(&it.step)).filter_map(|it| it.loss);
    let losses: Vec<_> = losses.map(|loss| loss.0).collect();
    let own = (losses.len() as u64 == bucket.steps)
        .then(|| losses.iter().sum::<f64>() / losses.len() as f64)?;
    let other = bucket.loss?.mean.0;
    let means = if before.step < after.step { [own, other] } else { [other, own] };
    Some(figures("loss", steps.start, steps.end.saturating_sub(1), means))
}

#[cfg(test)]
mod tests {
    use crate::profile::synthetic::Job;
    use crate::protocol::Real;

    #[test]
    fn the_first_step_whose_losses_differ_is_named() {
        let before = Job::new(1, 1).trained(30).snapshot();
        let mut after = Job::new(1, 1).trained(12).snapshot();
        assert!(super::compare(&before, &after).unwrap().contains("identical in steps 1–12"));
        after.steps[6].loss = Some(Real(9.5));
        assert!(super::compare(&before, &after).unwrap().contains("first differ in step 7"));
    }

    #[test]
    fn a_far_longer_run_is_compared_at_the_shorter_ones_end() {
        let [short, long] = [100, 1500].map(|steps| Job::new(1, 1).trained(steps).snapshot());
        assert!(super::compare(&long, &short).unwrap().contains("97–100"));
    }
}

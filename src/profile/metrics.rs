//! The scalars that a job logs, in bounded memory.

use std::collections::BTreeMap;

use super::MetricPoint;
use crate::protocol::Scalar;

const MOST_NAMES: usize = 200;
const LONGEST_NAME: usize = 200;
const MOST_POINTS: usize = 1000;
/// When a series is full, its latest points stay whole, and the rest are thinned to about as many.
const KEPT_WHOLE: usize = 300;

#[derive(Clone, Default)]
pub struct Metrics {
    pub series: BTreeMap<String, Vec<MetricPoint>>,
    /// The rank whose values each series holds: the lowest that logs the name.
    pub ranks: BTreeMap<String, u32>,
}

impl Metrics {
    pub fn add(&mut self, rank: u32, scalars: &[Scalar]) {
        for &Scalar { ref name, step, value } in scalars {
            let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
            match self.ranks.get(name) {
                Some(&owner) if owner < rank => continue,
                Some(&owner) if owner == rank => {}
                None if self.series.len() >= MOST_NAMES => continue,
                _ => {
                    self.ranks.insert(name.into(), rank);
                    self.series.insert(name.into(), Vec::new());
                }
            }
            let Some(points) = self.series.get_mut(name) else { continue };
            if points.len() >= MOST_POINTS {
                thin(points);
            }
            points.push(MetricPoint { step, value });
        }
    }
}

/// Keeps the first of the older points in each of some equal stretches of steps.
fn thin(points: &mut Vec<MetricPoint>) {
    let latest = points.split_off(points.len() - KEPT_WHOLE);
    let steps = || points.iter().map(|point| point.step);
    let span = steps().max().unwrap_or(0) - steps().min().unwrap_or(0);
    // With powers of two, a later thinning merges whole stretches, and the spacing stays even.
    let stretch = (span / KEPT_WHOLE as u64).max(1).next_power_of_two();
    points.dedup_by_key(|point| point.step / stretch);
    // Steps that start again, as in a sweep, are not merged above.
    points.drain(..points.len().saturating_sub(2 * KEPT_WHOLE));
    points.extend(latest);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Real;

    fn scalar(name: &str, step: u64, value: f64) -> [Scalar; 1] {
        [Scalar { name: name.into(), step, value: Real(value) }]
    }

    #[test]
    fn a_long_series_covers_the_whole_run_and_keeps_its_end_whole() {
        let mut metrics = Metrics::default();
        (1..=100_000).for_each(|step| metrics.add(0, &scalar("reward", step, 1.0)));
        let steps: Vec<_> = metrics.series["reward"].iter().map(|point| point.step).collect();
        assert!(steps.len() <= MOST_POINTS && steps[0] == 1);
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] <= 1024));
        assert!(steps.ends_with(&Vec::from_iter(99_701..=100_000)));
    }

    #[test]
    fn a_name_belongs_to_the_lowest_rank_that_logs_it() {
        let mut metrics = Metrics::default();
        for rank in [2, 1, 2, 1] {
            metrics.add(rank, &scalar("reward", 1, rank.into()));
        }
        assert_eq!(metrics.series["reward"], [MetricPoint { step: 1, value: Real(1.0) }; 2]);
    }
}

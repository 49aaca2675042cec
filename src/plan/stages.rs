//! Cuts a list of layers into pipeline stages.

use std::ops::Range;

/// Cuts layers into stages so that the costliest stage is as cheap as it can be, and the others as
/// even as that allows. Returns `None` if a stage would be empty.
pub fn partition(costs: &[u64], stages: usize) -> Option<Vec<Range<usize>>> {
    if stages == 0 || stages > costs.len() {
        return None;
    }
    let cap = lowest_cap(costs, stages);
    // For each count of stages and of layers: the least sum of squared costs, and the last cut.
    let mut best = vec![vec![(f64::INFINITY, 0); costs.len() + 1]; stages + 1];
    best[0][0].0 = 0.0;
    for stage in 1..=stages {
        let first_end = if stage == stages { costs.len() } else { stage };
        for end in first_end..=costs.len() {
            let mut cost = 0;
            for start in (0..end).rev() {
                cost += u128::from(costs[start]);
                if cost > cap {
                    break;
                }
                let squares = best[stage - 1][start].0 + (cost as f64).powi(2);
                if squares < best[stage][end].0 {
                    best[stage][end] = (squares, start);
                }
            }
        }
    }
    let mut end = costs.len();
    let mut ranges = vec![0..0; stages];
    for stage in (0..stages).rev() {
        ranges[stage] = best[stage + 1][end].1..end;
        end = ranges[stage].start;
    }
    Some(ranges)
}

fn lowest_cap(costs: &[u64], stages: usize) -> u128 {
    let costs = || costs.iter().map(|&cost| u128::from(cost));
    let (mut low, mut high) = (costs().max().unwrap_or(0), costs().sum::<u128>());
    while low < high {
        let cap = low.midpoint(high);
        let (needed, _) = costs().fold((1, 0), |(needed, load), cost| {
            if load + cost > cap { (needed + 1, cost) } else { (needed, load + cost) }
        });
        if needed <= stages { high = cap } else { low = cap + 1 }
    }
    low
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn best_by_trying_all(costs: &[u64], stages: usize) -> u64 {
        if stages == 1 {
            return costs.iter().sum();
        }
        let cut_at = |cut: usize| {
            costs[..cut].iter().sum::<u64>().max(best_by_trying_all(&costs[cut..], stages - 1))
        };
        (1..=costs.len() + 1 - stages).map(cut_at).min().unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn stages_cover_the_layers_and_are_balanced(costs in prop::collection::vec(0..50u64, 1..10), stages in 1..11usize) {
            let Some(ranges) = partition(&costs, stages) else {
                prop_assert!(stages > costs.len());
                return Ok(());
            };
            prop_assert!(ranges.len() == stages && ranges.iter().all(|range| !range.is_empty()));
            prop_assert!(ranges.iter().cloned().flatten().eq(0..costs.len()));
            let costliest = ranges.into_iter().map(|range| costs[range].iter().sum::<u64>()).max();
            prop_assert_eq!(costliest, Some(best_by_trying_all(&costs, stages)));
        }
    }
}

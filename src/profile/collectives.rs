//! The table of collectives: one row for each operation and group, as the mean of its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::rank::Rank;
use crate::protocol::CollectiveTraffic;

/// Calls and bytes are those of each rank's latest sample. Waits vary, so they are recent means.
pub fn rows(ranks: &BTreeMap<u32, Rank>) -> Vec<CollectiveTraffic> {
    let mut sums = BTreeMap::<_, Sum>::new();
    for rank in ranks.values() {
        let ticks = rank.window.current();
        let Some(latest) = rank.window.ticks.back() else { continue };
        let mut own = BTreeMap::<_, Sum>::new();
        for row in &latest.collectives {
            let sum = own.entry(key(row)).or_default();
            sum.size = sum.size.max(row.ranks);
            sum.calls += row.calls as f64;
            sum.bytes += row.bytes as f64;
        }
        for row in ticks.clone().flat_map(|tick| &tick.collectives) {
            own.entry(key(row)).and_modify(|sum| sum.wait_ns += row.wait_ns as f64);
        }
        for (key, own) in own {
            let sum = sums.entry(key).or_default();
            (sum.ranks, sum.size) = (sum.ranks + 1.0, sum.size.max(own.size));
            sum.calls += own.calls;
            sum.bytes += own.bytes;
            sum.wait_ns += own.wait_ns / ticks.len() as f64;
        }
    }
    let row = |((operation, group), sum): ((&str, &str), Sum)| {
        let [calls, bytes, wait_ns] =
            [sum.calls, sum.bytes, sum.wait_ns].map(|total| (total / sum.ranks).round() as u64);
        let (operation, group) = (operation.into(), group.into());
        CollectiveTraffic { operation, group, ranks: sum.size, calls, bytes, wait_ns }
    };
    let mut rows: Vec<_> = sums.into_iter().map(row).collect();
    rows.sort_by_key(|row| Reverse(row.bytes));
    rows
}

fn key(row: &CollectiveTraffic) -> (&str, &str) {
    (&row.operation, &row.group)
}

#[derive(Default)]
struct Sum {
    /// How many ranks have been added.
    ranks: f64,
    size: u32,
    calls: f64,
    bytes: f64,
    wait_ns: f64,
}

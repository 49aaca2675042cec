//! Notices the findings whose symptoms have gone, so that they can stay on record as past.

use crate::protocol::Finding;

/// A finding that lasted less than this may have been a busy moment of the machine.
const SHORTEST_NS: u64 = 10_000_000_000;
/// These say that something never happens or never ends, so they go only if they were wrong.
const DISPROVABLE: [&str; 3] = ["memory_growth", "no_gradient", "not_updated"];

/// The present findings, each with the time at which one of its kind was first seen.
#[derive(Default)]
pub struct FindingAges(Vec<(u64, Finding)>);

impl FindingAges {
    /// Takes the present findings. Returns those that have just become past.
    pub fn update(&mut self, findings: &[Finding], now_ns: u64) -> Vec<Finding> {
        let old = std::mem::take(&mut self.0);
        let since_ns = |kind: &String| old.iter().find(|it| it.1.kind == *kind).map(|it| it.0);
        let present = findings.iter().filter(|finding| !finding.past);
        self.0 = present.map(|it| (since_ns(&it.kind).unwrap_or(now_ns), it.clone())).collect();
        // A finding whose rank or module has become known, or that has changed sides, goes on.
        let goes_on = |old: &Finding| {
            let is_alike = |new: &Finding| {
                new.kind == old.kind || (new.is_standstill() && old.is_standstill())
            };
            self.0.iter().any(|(_, new)| is_alike(new))
        };
        let was_true = |since_ns: u64, old: &Finding| {
            let has_lasted = now_ns.saturating_sub(since_ns) >= SHORTEST_NS;
            !DISPROVABLE.contains(&&old.kind[..]) && (has_lasted || old.is_standstill())
        };
        let gone = old.into_iter().filter(|(since_ns, it)| !goes_on(it) && was_true(*since_ns, it));
        gone.map(|(_, finding)| finding).collect()
    }
}

//! Limits the bytes a second that bulky events add to a recording.

use std::collections::HashSet;

/// A limit on bytes. Once the first allowance is spent, events pass in rounds of one from every
/// rank (of the same step where ranks sample alike), with pauses that keep to the rate.
pub struct RateLimit {
    allowance: f64,
    bytes_per_s: f64,
    credit: f64,
    at_ns: u64,
    round_step: u64,
    served: HashSet<Option<u32>>,
}

impl RateLimit {
    pub fn new(allowance: u64, bytes_per_s: u64) -> Self {
        let (allowance, bytes_per_s) = (allowance as f64, bytes_per_s as f64);
        let served = HashSet::new();
        Self { allowance, bytes_per_s, credit: allowance, at_ns: 0, round_step: 0, served }
    }

    pub fn admits(&mut self, at_ns: u64, rank: Option<u32>, step: u64) -> bool {
        let seconds = at_ns.saturating_sub(std::mem::replace(&mut self.at_ns, at_ns)) as f64 / 1e9;
        self.credit = self.allowance.min(self.credit + seconds * self.bytes_per_s);
        if self.credit > 0.0 && self.served.contains(&rank) {
            self.served.clear();
            self.round_step = step;
        }
        (step >= self.round_step && self.served.insert(rank)) || self.credit > 0.0
    }

    pub fn charge(&mut self, bytes: usize) {
        self.credit -= bytes as f64;
    }
}

//! Which sample comes when: a function of the seed and the position, never of timing or layout.

use serde::{Deserialize, Serialize};

/// The order of the samples. A long text is still being tokenised when training starts, so the
/// first epoch is shuffled within windows that double in size. Its stream is made of shuffled
/// blocks, so that each window draws on the whole corpus. Later epochs are shuffled whole.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Order {
    pub seq_len: u64,
    /// The shuffle's seed; `None` keeps the samples in order.
    pub seed: Option<u64>,
    /// The size of the first window, in samples; `u64::MAX` shuffles the first epoch whole too.
    pub first_window: u64,
}

impl Order {
    /// How many tokens must be ready, unless the stream is shorter, to find this position's sample.
    pub fn tokens_needed(&self, position: u64) -> u64 {
        let end = if self.seed.is_some() { self.window(position).1 } else { position + 1 };
        end.saturating_mul(self.seq_len).saturating_add(1)
    }

    /// The sample at `position`, out of `samples`. Any total that covers `tokens_needed` gives the
    /// same answer, so the final total need not be known.
    pub fn sample_at(&self, position: u64, samples: u64) -> u64 {
        let (epoch, index) = (position / samples, position % samples);
        let Some(seed) = self.seed else { return index };
        let (start, end) = if epoch == 0 { self.window(index) } else { (0, samples) };
        let key = mix(mix(mix(seed) ^ epoch) ^ start);
        start + permute(index - start, end.min(samples) - start, key)
    }

    fn window(&self, index: u64) -> (u64, u64) {
        match (index / self.first_window).checked_ilog2() {
            None => (0, self.first_window),
            Some(doublings) => {
                let start = self.first_window << doublings;
                (start, start.saturating_mul(2))
            }
        }
    }
}

/// A permutation of `0..size` that needs no table: a Feistel network over the next power of four,
/// applied again until the result is in range.
pub fn permute(mut index: u64, size: u64, key: u64) -> u64 {
    let half = size.next_power_of_two().ilog2().div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..6 {
            (left, right) = (right, left ^ (mix(key ^ (right << 3 | round)) & mask));
        }
        index = left << half | right;
        if index < size {
            return index;
        }
    }
}

/// The SplitMix64 finaliser.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

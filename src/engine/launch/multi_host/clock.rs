//! Measures how far a member's clock is ahead of rank 0's; a relayed hello is too slow for that.

use std::thread;
use std::time::{Duration, Instant};

use super::environment::JOIN_TIMEOUT;
use crate::engine::ffi::c10d::Store;
use crate::error::Failure;
use crate::host::unix_ns;

const KEY: &str = "dstop/relay/clock";
const BEAT: Duration = Duration::from_millis(2);
const READINGS: usize = 40;

/// Rank 0 keeps writing its time while it waits for members.
pub fn publish(store: &Store, how_long: Duration) -> anyhow::Result<()> {
    let began = Instant::now();
    while began.elapsed() < how_long {
        store.set(KEY, &unix_ns().to_le_bytes())?;
        thread::sleep(BEAT);
    }
    Ok(())
}

/// Returns this clock's lead over rank 0's in nanoseconds, waiting for rank 0 if need be. Every
/// reading includes some delay, so the smallest is the most accurate.
pub fn measure(store: &Store) -> anyhow::Result<i64> {
    let began = Instant::now();
    let (mut last, mut readings) = (store.get(KEY)?, Vec::new());
    while readings.len() < READINGS {
        if began.elapsed() > JOIN_TIMEOUT {
            return Err(Failure::run("rank 0 did not join within 10 minutes").into());
        }
        thread::sleep(if readings.is_empty() { BEAT * 25 } else { BEAT / 4 });
        let value = store.get(KEY)?;
        // A value that stays the same may be left from an earlier start.
        if value != last
            && let Some(Ok(theirs)) = value.as_deref().map(<[u8; 8]>::try_from)
        {
            readings.push(unix_ns().wrapping_sub(u64::from_le_bytes(theirs)) as i64);
        }
        last = value;
    }
    Ok(readings.into_iter().min().unwrap_or_default())
}

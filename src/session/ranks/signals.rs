//! The signals on which a run finishes its step, saves and ends.

use std::sync::LazyLock;

use crossbeam_channel::{Receiver, never, unbounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use crate::engine::host::field;

/// SIGHUP comes from a closed terminal, and SIGUSR1 from a scheduler ahead of the time limit.
/// Under `nohup`, SIGHUP stays ignored.
pub fn stopping() -> &'static [i32] {
    static SIGNALS: LazyLock<Vec<i32>> = LazyLock::new(|| {
        let ignored = field("/proc/self/status", "SigIgn").unwrap_or_default();
        let hangup = (u64::from_str_radix(&ignored, 16).unwrap_or(0) & 1 == 0).then_some(SIGHUP);
        [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
    });
    &SIGNALS
}

/// From now on those signals arrive here, and no longer end this process.
pub fn receive() -> Receiver<i32> {
    let Ok(mut signals) = Signals::new(stopping()) else { return never() };
    let (sender, receiver) = unbounded();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    receiver
}

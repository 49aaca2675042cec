//! The signals on which a run finishes its step, saves and ends.

use std::sync::LazyLock;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use crate::host::process::ignores_signal;

/// SIGHUP comes from a closed terminal, and SIGUSR1 from a scheduler ahead of the time limit.
/// Under `nohup`, SIGHUP stays ignored.
pub fn stopping() -> &'static [i32] {
    static SIGNALS: LazyLock<Vec<i32>> = LazyLock::new(|| {
        let hangup = Some(SIGHUP).filter(|&signal| !ignores_signal(std::process::id(), signal));
        [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
    });
    &SIGNALS
}

//! Passes signals on to a job so that it gets each exactly once.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use super::agent::SOCKET_VARIABLE;
use crate::host::process::{ignores_signal, with_variable};

/// The signals to pass on. Those that this process was started to ignore, as by `nohup`, are left
/// out, since a handler here would restore their usual effect on the job.
pub fn passed_on() -> Vec<i32> {
    let all = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
    all.into_iter().filter(|&signal| !ignores_signal(std::process::id(), signal)).collect()
}

/// An idle process beside the job. Terminals and schedulers signal all of a group at once, and
/// then this one dies, which shows that the job has had the signal already.
pub struct GroupSignalDetector(Option<Child>);

impl GroupSignalDetector {
    pub fn new() -> Self {
        let mut idle = Command::new("sh");
        idle.args(["-c", "ulimit -c 0; exec cat"]);
        Self(idle.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok())
    }

    pub fn saw(&mut self, signal: i32) -> bool {
        let Some(child) = &mut self.0 else { return false };
        // A pending signal kills the detector before it can read the end of its input.
        sleep(Duration::from_millis(20));
        let status = child.wait();
        *self = Self::new();
        status.is_ok_and(|status| status.signal() == Some(signal))
    }
}

/// Signals whatever is left of the job that was started with this socket.
pub fn signal_descendants(socket: &Path, signal: Signal) {
    let pids = with_variable(SOCKET_VARIABLE, socket.as_os_str());
    for pid in pids.into_iter().filter_map(Pid::from_raw) {
        let _ = kill_process(pid, signal);
    }
}

//! What a job's exit status means for the run.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use signal_hook::consts::{SIGINT, SIGKILL, SIGTERM};
use signal_hook::low_level::signal_name;

use crate::error::Failure;
use crate::protocol::Exit;

/// Launchers that exit with 1 whenever they are signalled, however their workers end.
const LAUNCHERS: [&str; 5] =
    ["torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"];

pub fn of_status(status: ExitStatus) -> Exit {
    status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal)
}

/// Whether a process ended of a signal that `stop` sends, rather than failing while it handled it.
pub fn is_of_stop_signal(exit: Exit) -> bool {
    [SIGINT, SIGTERM].iter().any(|&it| exit == Exit::Signal(it) || exit == Exit::Code(128 + it))
}

/// Whether the command's own exit shows no failure after `stop`. Its ranks' exits still may.
pub fn is_answer_to_stop<'a>(exit: Exit, mut command: impl Iterator<Item = &'a OsString>) -> bool {
    let is_launcher = |word: &OsString| {
        Path::new(word).file_name().is_some_and(|name| LAUNCHERS.iter().any(|known| name == *known))
    };
    exit == Exit::Code(0)
        || is_of_stop_signal(exit)
        || (exit == Exit::Code(1) && command.any(is_launcher))
}

/// The failure for an exit, with the code that a shell would give.
pub fn failure_of(who: &str, exit: Exit) -> Failure {
    let (code, how) = match exit {
        Exit::Signal(signal) => {
            let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
            (128 + signal, format!("was ended by {name}"))
        }
        Exit::Code(code) => (code, format!("exited with code {code}")),
        Exit::OutOfMemory | Exit::Unreachable => (128 + SIGKILL, "was killed".into()),
    };
    Failure { code: code as u8, message: format!("{who} {how}") }
}

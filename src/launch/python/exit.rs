//! What a job's exit status means for the run.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use signal_hook::low_level::signal_name;

use crate::error::Failure;

/// Launchers that exit with 1 whenever they are signalled, however their workers end.
const LAUNCHERS: [&str; 5] =
    ["torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"];

/// Whether the job ended of the signal itself, rather than failing while it handled it.
pub fn is_answer_to<'a>(
    signal: i32,
    status: ExitStatus,
    mut command: impl Iterator<Item = &'a OsString>,
) -> bool {
    let is_launcher = |word: &OsString| {
        Path::new(word).file_name().is_some_and(|name| LAUNCHERS.iter().any(|known| name == *known))
    };
    status.signal() == Some(signal)
        || status.code() == Some(128 + signal)
        || (status.code() == Some(1) && command.any(is_launcher))
}

/// The failure for an exit status, with the code that a shell would give.
pub fn failure_of(status: ExitStatus) -> Failure {
    let (code, how) = match (status.signal(), status.code().unwrap_or(1)) {
        (Some(signal), _) => {
            let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
            (128 + signal, format!("was ended by {name}"))
        }
        (None, code) => (code, format!("exited with code {code}")),
    };
    Failure { code: code as u8, message: format!("the job {how}") }
}

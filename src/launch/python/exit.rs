//! What a job's exit status means for the run.

use std::ffi::OsString;
use std::path::Path;

use signal_hook::consts::SIGKILL;

use crate::error::Failure;
use crate::protocol::Exit;
use crate::text::signal_name;

/// Launchers that exit with 1 whenever they are signalled, however their workers end.
const LAUNCHERS: [&str; 5] =
    ["torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"];

/// Whether the command's own exit shows no failure after `stop`. Its ranks' exits still may.
pub fn is_answer_to_stop(exit: Exit, command: &[OsString]) -> bool {
    let is_launcher = |word: &OsString| {
        Path::new(word).file_name().is_some_and(|name| LAUNCHERS.iter().any(|known| name == *known))
    };
    exit.is_orderly() || (exit == Exit::Code(1) && command.iter().any(is_launcher))
}

/// The failure for an exit, with the code that a shell would give.
pub fn failure_of(who: &str, exit: Exit) -> Failure {
    let (code, how) = match exit {
        Exit::Signal(signal) => (128 + signal, format!("was ended by {}", signal_name(signal))),
        Exit::Code(code) => (code, format!("exited with code {code}")),
        Exit::OutOfMemory | Exit::Unreachable => (128 + SIGKILL, "was killed".into()),
    };
    Failure { code: code as u8, message: format!("{who} {how}") }
}

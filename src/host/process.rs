//! This process and its children: starting it again, signals and exits.

use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{env, thread};

use crossbeam_channel::{Receiver, never, unbounded};
#[cfg(target_os = "linux")]
use procfs::process::Process;
use signal_hook::consts::SIGKILL;
use signal_hook::iterator::Signals;

use super::resources::oom_kills;
use crate::protocol::Exit;

/// A command that reruns this program with the same arguments, as a user's own binary needs.
pub fn this_program() -> Command {
    // A file that has been replaced since the start can still be run through /proc.
    let program = env::current_exe().ok().filter(|program| program.exists());
    let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command
}

/// Whether a process ignores a signal, as it does SIGHUP under `nohup`.
#[cfg(target_os = "linux")]
pub fn ignores_signal(pid: u32, signal: i32) -> bool {
    let status = Process::new(pid as i32).and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}

/// From now on these signals arrive in the channel, and no longer end this process.
pub fn receive_signals(signals: &[i32]) -> Receiver<i32> {
    let Ok(mut signals) = Signals::new(signals) else { return never() };
    let (sender, receiver) = unbounded();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    receiver
}

/// The processes that were started with this variable and value, and that this user may inspect.
#[cfg(target_os = "linux")]
pub fn with_variable(name: &str, value: &OsStr) -> Vec<i32> {
    let has_it = |process: &Process| {
        process.environ().is_ok_and(|all| all.get(OsStr::new(name)).is_some_and(|it| it == value))
    };
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter(has_it).map(|process| process.pid).collect()
}

pub fn exit_of(status: ExitStatus) -> Exit {
    status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal)
}

/// Lays a SIGKILL on the kernel, if `oom_kills` has risen above `before`.
pub fn or_out_of_memory(exit: Exit, before: i64) -> Exit {
    if exit == Exit::Signal(SIGKILL) && oom_kills() > before { Exit::OutOfMemory } else { exit }
}

/// Makes this process the parent of its descendants' orphans, so that it can read how they end.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

// Always false: the build without the engine also runs on systems that have no /proc.
#[cfg(not(target_os = "linux"))]
pub fn ignores_signal(_pid: u32, _signal: i32) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub fn with_variable(_name: &str, _value: &OsStr) -> Vec<i32> {
    Vec::new()
}

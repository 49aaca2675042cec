//! Starts the user's command with the Python agent in it, and passes signals on to it.

mod agent;
mod excerpts;
mod exit;
mod faults;
mod hosts;
mod inspector;
#[cfg(target_os = "linux")]
mod joined;
mod links;
mod log_writer;
mod monitor;
mod output;
mod positions;
mod processes;
mod signals;
mod watcher;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

#[cfg(target_os = "linux")]
pub use joined::JoinedJob;
pub use log_writer::run_if_log_writer;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::{SIGUSR1, SIGUSR2};

use self::signals::{GroupSignalDetector, signal_descendants};
use self::watcher::{Watcher, describe};
use crate::error::{Failure, RunResult};
use crate::host::process::{adopt_orphans, exit_of, ignores_signal};
use crate::profile::Profile;
use crate::protocol::{Event, RunInfo};
use crate::supervisor::launcher::{Launcher, RunContext, Stop};

const NOTHING_SEEN: &str = "no training was seen: the agent needs torch 2.4 or later, a backward \
    pass through an nn.Module, and a Python that keeps PYTHONPATH (no -I, -E or -S, no container); \
    a process forked after its parent has called a model is taken for a data worker";

#[derive(Default)]
pub struct PythonJob {
    /// The program and its arguments. It is never empty.
    command: Vec<OsString>,
    running: Option<Running>,
    /// The signal that `stop` has sent.
    stopped_with: Option<Signal>,
    /// The first host has ended the job because of `--fail-on`.
    is_failed_by_leader: bool,
}

struct Running {
    child: Child,
    watcher: Watcher,
    group_signals: GroupSignalDetector,
    /// The log file, or `None` where the job writes to dstop's own streams.
    output: Option<PathBuf>,
    /// The command's exit status. After `stop`, its ranks may outlive it.
    status: Option<ExitStatus>,
}

impl PythonJob {
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, ..Self::default() }
    }

    fn words(&self) -> Vec<String> {
        self.command.iter().map(|word| word.to_string_lossy().into()).collect()
    }

    fn cannot_start(&self, error: &io::Error) -> Failure {
        let program = self.command[0].to_string_lossy();
        let remedy = match error.kind() {
            _ if program.ends_with(".py") => {
                format!("; name the interpreter too: `dstop run -- python {program}`")
            }
            ErrorKind::NotFound => "; check its spelling, or activate its environment".into(),
            _ => String::new(),
        };
        Failure::usage(format!("cannot start `{program}`: {error}{remedy}"))
    }
}

impl Launcher for PythonJob {
    fn info(&self) -> RunInfo {
        describe(&self.words()).0
    }

    fn code_folder(&self) -> PathBuf {
        describe(&self.words()).1
    }

    fn pids(&self) -> Vec<u32> {
        let processes = self.running.iter().flat_map(|it| &it.watcher.monitor.processes.by_pid);
        processes.filter(|(_, it)| !it.has_ended()).map(|(&pid, _)| pid).collect()
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        let watcher = Watcher::new(context)?;
        let cannot = |error| Failure::run(format!("cannot set up the job: {error}"));
        agent::install(&watcher.agent, &watcher.socket, &mut command).map_err(cannot)?;
        let mut output = None;
        if !watcher.context.headless {
            output = Some(output::capture(&watcher.context, &mut command).map_err(cannot)?);
            command.stdin(io::stdout()).process_group(0);
        }
        let group_signals = GroupSignalDetector::new();
        let child = command.spawn().map_err(|error| self.cannot_start(&error))?;
        self.running = Some(Running { child, watcher, group_signals, output, status: None });
        Ok(())
    }

    fn signals(&self) -> Vec<i32> {
        signals::passed_on()
    }

    fn stop(&mut self, why: Stop) -> bool {
        let Some(running) = &mut self.running else { return true };
        let watcher = &mut running.watcher;
        // Whoever sends a signal sends it to each host, as `srun` does.
        if !matches!(why, Stop::Signal(_)) {
            watcher.stop_other_hosts(why);
        }
        if running.status.is_some() {
            let signal = if why == Stop::Abort { Signal::KILL } else { Signal::TERM };
            signal_descendants(&watcher.socket, signal);
            return true;
        }
        if matches!(why, Stop::Verb | Stop::Finding) {
            adopt_orphans();
        }
        watcher.receive();
        watcher.monitor.processes.is_stopping |= !matches!(why, Stop::Signal(SIGUSR1 | SIGUSR2));
        let job = Pid::from_child(&running.child);
        // A job that a script has started in the background ignores SIGINT.
        let interruptible = !ignores_signal(running.child.id(), Signal::INT.as_raw())
            && !watcher.monitor.is_stuck_in_native_code;
        if why == Stop::Verb && !watcher.context.headless && interruptible {
            // Send SIGINT as the terminal would, so that the job's handler can save its work.
            self.stopped_with = Some(Signal::INT);
            let _ = kill_process_group(job, Signal::INT);
            return true;
        }
        let signal = match why {
            Stop::Verb | Stop::Finding => Some(*self.stopped_with.insert(Signal::TERM)),
            Stop::Abort => Some(*self.stopped_with.insert(Signal::KILL)),
            Stop::Signal(number) if running.group_signals.saw(number) => None,
            Stop::Signal(number) => Signal::from_named_raw(number),
        };
        if let Some(signal) = signal {
            let _ = kill_process(job, signal);
        }
        true
    }

    fn observe(&mut self, rank: u32, event: &Event) {
        self.running.iter_mut().for_each(|running| running.watcher.observe(rank, event));
    }

    fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        self.running.as_mut().map_or(Vec::new(), |running| running.watcher.take_events())
    }

    fn is_led(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.watcher.is_led())
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let running = self.running.as_mut()?;
        let ended = running.child.try_wait().ok().flatten();
        if let Some(why) = running.watcher.poll(&[running.child.id()], profile) {
            self.is_failed_by_leader |= why == Stop::Finding;
            self.stop(why);
        }
        let (running, status) = (self.running.as_mut()?, ended?);
        let watcher = &mut running.watcher;
        if let (None, Some(signal)) = (running.status.replace(status), self.stopped_with) {
            // A shell script passes no signal on to the Python that it runs.
            let signal = if signal == Signal::KILL { signal } else { Signal::TERM };
            signal_descendants(&watcher.socket, signal);
        }
        let asked = self.stopped_with.filter(|&signal| signal != Signal::KILL);
        if (asked.is_some() && !watcher.monitor.processes.collect_ranks())
            || watcher.awaits_other_hosts()
        {
            return None;
        }
        let exit = exit_of(status);
        watcher.monitor.command_ended(running.child.id(), exit);
        if self.stopped_with.is_none() && status.success() && watcher.first_rank.is_none() {
            watcher.log(NOTHING_SEEN.into());
        }
        if self.is_failed_by_leader {
            return Some(Err(Failure::run("--fail-on ended the job; the first host says why")));
        }
        let is_answer = asked.is_some() && exit::is_answer_to_stop(exit, &self.command);
        let failed_rank = watcher.monitor.processes.failed_while_stopping().filter(|_| is_answer);
        let mut failure = match failed_rank {
            Some((rank, exit)) => exit::failure_of(&format!("while it stopped, rank {rank}"), exit),
            None if is_answer || status.success() => return Some(Ok(())),
            None => exit::failure_of("the job", exit),
        };
        if let Some(file) = &running.output {
            failure.message += &format!("; its output is in {}", file.display());
        }
        Some(Err(failure))
    }
}

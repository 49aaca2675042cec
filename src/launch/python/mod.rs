//! Starts the user's command with the Python agent in it, and passes signals on to it.

mod agent;
mod excerpts;
mod exit;
mod faults;
mod inspector;
mod links;
mod log_writer;
mod monitor;
mod output;
mod positions;
mod processes;
mod signals;

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, ExitStatus};

pub use log_writer::run_if_log_writer;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::{SIGUSR1, SIGUSR2};

use self::links::Links;
use self::monitor::Monitor;
use self::signals::{GroupSignalDetector, signal_descendants};
use crate::error::{Failure, RunResult};
use crate::host::process::{adopt_orphans, exit_of, ignores_signal};
use crate::host::resources::oom_kills;
use crate::plan::peak::peak_flops;
use crate::profile::Profile;
use crate::protocol::{Device, Event, PeakOrigin, RunInfo, State};
use crate::redact;
use crate::supervisor::launcher::{Launcher, RunContext, Stop};

const NOTHING_SEEN: &str = "no training was seen: the agent needs torch 2.4 or later, a backward \
    pass through an nn.Module, and a Python that keeps PYTHONPATH (no -I, -E or -S, no container); \
    a process forked after its parent has called a model is taken for a data worker";

#[derive(Default)]
pub struct PythonJob {
    /// The program and its arguments. It is never empty.
    command: Vec<OsString>,
    running: Option<Running>,
    monitor: Monitor,
    precision: String,
    steps_done: u64,
    /// The rank that came first, whose device is announced, and the number of ranks.
    first_rank: Option<(u32, u32)>,
    backend: Option<String>,
    device_line: String,
    /// The signal that `stop` has sent.
    stopped_with: Option<Signal>,
}

struct Running {
    child: Child,
    context: RunContext,
    group_signals: GroupSignalDetector,
    /// The log file, or `None` where the job writes to dstop's own streams.
    output: Option<PathBuf>,
    /// The job's own link to the supervisor's socket.
    socket: PathBuf,
    links: Links,
    /// The command's exit status. After `stop`, its ranks may outlive it.
    status: Option<ExitStatus>,
}

impl PythonJob {
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, ..Self::default() }
    }

    /// Says what the first rank trains on, and again if that changes.
    fn announce(&mut self, rank: u32, device: &Device) {
        let who = match self.first_rank {
            Some((first, _)) if first != rank => return,
            Some((_, world @ 2..)) => format!("rank {rank} of {world} trains"),
            _ => "training".into(),
        };
        let backend = self.backend.as_ref().map_or(String::new(), |it| format!(", backend {it}"));
        let line = format!("{who} on {} ({}){backend}", device.id, device.name);
        if let Some(running) = self.running.as_ref().filter(|_| line != self.device_line) {
            running.context.link.event(None, Event::Log(line.clone()));
            self.device_line = line;
        }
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
        let script = self.command.iter().find(|word| word.as_encoded_bytes().ends_with(b".py"));
        // The word may be a whole command line, as after `sh -c`.
        let word = script.unwrap_or(&self.command[0]).to_string_lossy();
        let name = Path::new(&*redact::text(&word)).file_stem().unwrap_or_default().to_owned();
        RunInfo { name: Some(name.to_string_lossy().into()), ..RunInfo::default() }
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        let folder = &context.private;
        let unwritable =
            |error| Failure::run(format!("cannot write in {}: {error}", folder.display()));
        // Use a unique link, so that an orphaned job cannot connect to a later run of this name.
        let unique = format!("{:x}", process::id());
        let (socket, agent) = (folder.join(&unique), folder.join(format!("agent-{unique}")));
        std::os::unix::fs::symlink(&context.socket, &socket).map_err(unwritable)?;
        agent::install(&agent, &socket, &mut command).map_err(unwritable)?;
        let links = Links::listen(&folder.join(unique + "h")).map_err(unwritable)?;
        let mut output = None;
        if !context.headless {
            let cannot = |error| Failure::run(format!("cannot set up the job's streams: {error}"));
            output = Some(output::capture(&context, &mut command).map_err(cannot)?);
            command.stdin(io::stdout()).process_group(0);
        }
        self.monitor.processes.oom_kills = oom_kills();
        let group_signals = GroupSignalDetector::new();
        let child = command.spawn().map_err(|error| self.cannot_start(&error))?;
        self.running =
            Some(Running { child, context, group_signals, output, socket, links, status: None });
        Ok(())
    }

    fn signals(&self) -> Vec<i32> {
        signals::passed_on()
    }

    fn stop(&mut self, why: Stop) -> bool {
        let Some(running) = &mut self.running else { return true };
        if running.status.is_some() {
            let signal = if why == Stop::Abort { Signal::KILL } else { Signal::TERM };
            signal_descendants(&running.socket, signal);
            return true;
        }
        if why == Stop::Verb {
            adopt_orphans();
        }
        self.monitor.receive(running.links.receive());
        self.monitor.processes.is_stopping |= !matches!(why, Stop::Signal(SIGUSR1 | SIGUSR2));
        let job = Pid::from_child(&running.child);
        // A job that a script has started in the background ignores SIGINT.
        let interruptible = !ignores_signal(running.child.id(), Signal::INT.as_raw())
            && !self.monitor.is_stuck_in_native_code;
        if why == Stop::Verb && !running.context.headless && interruptible {
            // Send SIGINT as the terminal would, so that the job's handler can save its work.
            self.stopped_with = Some(Signal::INT);
            let _ = kill_process_group(job, Signal::INT);
            return true;
        }
        let signal = match why {
            Stop::Verb => Some(*self.stopped_with.insert(Signal::TERM)),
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
        let Some(running) = &mut self.running else { return };
        match event {
            Event::Hello(hello) => {
                if self.first_rank.is_none_or(|(first, _)| rank == first) {
                    self.first_rank = Some((rank, hello.world));
                }
                self.monitor.receive(running.links.receive());
                self.monitor.processes.set_rank(hello.pid, rank);
            }
            Event::Placement(placement) => self.backend.clone_from(&placement.backend),
            Event::Fact(fact) => self.monitor.add_excerpts(fact),
            Event::Run(RunInfo { precision: Some(it), .. }) => self.precision.clone_from(it),
            Event::Report(report) => {
                self.steps_done = report.steps.iter().fold(self.steps_done, |n, s| n.max(s.step));
            }
            Event::Device(device) => {
                if let Some(device) = with_datasheet_peak(device, &self.precision) {
                    running.context.link.event(Some(rank), Event::Device(device));
                }
                self.announce(rank, device);
            }
            // The next process of a sweep or a restart continues from this count.
            Event::Disconnected => {
                let file = running.context.private.join("steps-done");
                let _ = fs::write(file, self.steps_done.to_string());
            }
            _ => {}
        }
    }

    fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        std::mem::take(&mut self.monitor.events)
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let running = self.running.as_mut()?;
        let ended = running.child.try_wait().ok().flatten();
        self.monitor.receive(running.links.receive());
        self.monitor.look(running.child.id(), profile.state() == State::Paused);
        let status = ended?;
        if let (None, Some(signal)) = (running.status.replace(status), self.stopped_with) {
            // A shell script passes no signal on to the Python that it runs.
            let signal = if signal == Signal::KILL { signal } else { Signal::TERM };
            signal_descendants(&running.socket, signal);
        }
        let asked = self.stopped_with.filter(|&signal| signal != Signal::KILL);
        if asked.is_some() && !self.monitor.processes.collect_ranks() {
            return None;
        }
        let exit = exit_of(status);
        self.monitor.command_ended(running.child.id(), exit);
        if self.stopped_with.is_none() && status.success() && self.first_rank.is_none() {
            running.context.link.event(None, Event::Log(NOTHING_SEEN.into()));
        }
        let is_answer = asked.is_some() && exit::is_answer_to_stop(exit, &self.command);
        let failed_rank = self.monitor.processes.failed_while_stopping().filter(|_| is_answer);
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

/// Adds a GPU's datasheet peak. Measuring it would delay the job and take its memory.
fn with_datasheet_peak(device: &Device, precision: &str) -> Option<Device> {
    let peak = peak_flops(&device.name, precision).filter(|_| device.peak_flops.is_none())?;
    let (peak_flops, peak_origin) = (Some(peak as u64), Some(PeakOrigin::Datasheet));
    Some(Device { peak_flops, peak_origin, ..device.clone() })
}

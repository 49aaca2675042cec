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
use std::process::{self, Child, Command, ExitStatus, Stdio};

pub use log_writer::run_if_log_writer;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::{SIGUSR1, SIGUSR2};

use self::monitor::Monitor;
use self::signals::{GroupSignalDetector, signal_descendants};
use crate::error::{Failure, RunResult};
use crate::host::process::{adopt_orphans, ignores_signal};
use crate::plan::peak::peak_flops;
use crate::profile::Profile;
use crate::protocol::{Device, Event, PeakOrigin, RunInfo, State};
use crate::redact;
use crate::supervisor::launcher::{Launcher, RunContext, Stop};

const NOTHING_SEEN: &str = "no training was seen: the agent needs torch 2.4 or later, a backward \
    pass through an nn.Module, and a Python that keeps PYTHONPATH (no -I, -E or -S, no container); \
    a process forked after its parent has called a model is taken for a data worker";

pub struct PythonJob {
    program: OsString,
    arguments: Vec<OsString>,
    signals: &'static [i32],
    running: Option<Running>,
    has_source: bool,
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
    monitor: Monitor,
    /// The command's exit status. After `stop`, its ranks may outlive it.
    status: Option<ExitStatus>,
}

impl PythonJob {
    pub fn new(command: Vec<OsString>) -> Self {
        let mut words = command.into_iter();
        Self {
            program: words.next().unwrap_or_default(),
            arguments: words.collect(),
            signals: signals::passed_on().leak(),
            running: None,
            has_source: false,
            precision: String::new(),
            steps_done: 0,
            first_rank: None,
            backend: None,
            device_line: String::new(),
            stopped_with: None,
        }
    }

    fn words(&self) -> impl Iterator<Item = &OsString> {
        [&self.program].into_iter().chain(&self.arguments)
    }

    /// Says what the job trains on, and again if that changes.
    fn announce(&mut self, device: &Device) {
        let who = match self.first_rank {
            Some((rank, world @ 2..)) => format!("rank {rank} of {world} trains"),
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
        let program = self.program.to_string_lossy();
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
        let script = self.words().find(|word| word.as_encoded_bytes().ends_with(b".py"));
        // The word may be a whole command line, as after `sh -c`.
        let word = script.unwrap_or(&self.program).to_string_lossy();
        let name = Path::new(&*redact::text(&word)).file_stem().unwrap_or_default().to_owned();
        RunInfo { name: Some(name.to_string_lossy().into()), ..RunInfo::default() }
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        let unwritable = |folder: &Path, error: io::Error| {
            Failure::run(format!("cannot write in {}: {error}", folder.display()))
        };
        // Use a unique link, so that an orphaned job cannot connect to a later run of this name.
        let unique = format!("{:x}", process::id());
        let socket = context.socket.with_file_name(&unique);
        std::os::unix::fs::symlink(&context.socket, &socket)
            .and_then(|()| {
                agent::install(
                    &context.private.join(format!("agent-{unique}")),
                    &socket,
                    &mut command,
                )
            })
            .map_err(|error| unwritable(&context.private, error))?;
        let monitor = Monitor::listen(&socket.with_file_name(unique + "h"))
            .map_err(|error| unwritable(&context.private, error))?;
        let mut output = None;
        if !context.headless {
            let cannot = |error| Failure::run(format!("cannot set up the job's streams: {error}"));
            let input = context.input.as_ref().map(|input| input.try_clone()).transpose();
            command.stdin(input.map_err(cannot)?.map_or_else(Stdio::null, Stdio::from));
            output = Some(output::capture(&context, &mut command).map_err(cannot)?);
            command.process_group(0);
        }
        let group_signals = GroupSignalDetector::new();
        let child = command.spawn().map_err(|error| self.cannot_start(&error))?;
        self.running =
            Some(Running { child, context, group_signals, output, socket, monitor, status: None });
        Ok(())
    }

    fn signals(&self) -> &'static [i32] {
        self.signals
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
        running.monitor.receive();
        running.monitor.processes.is_stopping |= !matches!(why, Stop::Signal(SIGUSR1 | SIGUSR2));
        let job = Pid::from_child(&running.child);
        // A job that a script has started in the background ignores SIGINT.
        let interruptible = !ignores_signal(running.child.id(), Signal::INT.as_raw())
            && !running.monitor.is_stuck_in_native_code;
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
        self.has_source = true;
        match event {
            Event::Hello(hello) if self.first_rank.is_none_or(|(first, _)| rank == first) => {
                self.first_rank = Some((rank, hello.world));
            }
            Event::Placement(placement) => self.backend.clone_from(&placement.backend),
            Event::Device(device) if self.first_rank.is_some_and(|(first, _)| rank == first) => {
                self.announce(device);
            }
            _ => {}
        }
        match (event, &mut self.running) {
            (Event::Hello(hello), Some(running)) => {
                running.monitor.receive();
                running.monitor.processes.set_rank(hello.pid, rank);
            }
            (Event::Fact(fact), Some(running)) => running.monitor.add_excerpts(fact),
            (Event::Run(RunInfo { precision: Some(precision), .. }), _) => {
                self.precision.clone_from(precision);
            }
            (Event::Report(report), _) => {
                self.steps_done = report.steps.iter().fold(self.steps_done, |n, s| n.max(s.step));
            }
            (Event::Device(device), Some(running)) if device.peak_flops.is_none() => {
                if let Some(device) = with_datasheet_peak(device, &self.precision) {
                    running.context.link.event(Some(rank), Event::Device(device));
                }
            }
            _ => {}
        }
    }

    /// Saves the step count, from which the next process of a sweep or a restart continues.
    fn disconnected(&mut self, _rank: u32) {
        if let Some(running) = &self.running {
            let file = running.context.socket.with_file_name("steps-done");
            let _ = fs::write(file, self.steps_done.to_string());
        }
    }

    fn take_events(&mut self) -> Vec<(Option<u32>, Event)> {
        self.running.as_mut().map(|it| std::mem::take(&mut it.monitor.events)).unwrap_or_default()
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let running = self.running.as_mut()?;
        let ended = running.child.try_wait().ok().flatten();
        running.monitor.receive();
        running.monitor.look(running.child.id(), profile.state() == State::Paused);
        let status = ended?;
        if let (None, Some(signal)) = (running.status.replace(status), self.stopped_with) {
            // A shell script passes no signal on to the Python that it runs.
            let signal = if signal == Signal::KILL { signal } else { Signal::TERM };
            signal_descendants(&running.socket, signal);
        }
        let asked = self.stopped_with.filter(|&signal| signal != Signal::KILL);
        if asked.is_some() && !running.monitor.processes.collect_ranks() {
            return None;
        }
        let exit = exit::of_status(status);
        running.monitor.command_ended(running.child.id(), exit);
        let Running { context, output, monitor, .. } = self.running.as_ref()?;
        if self.stopped_with.is_none() && status.success() && !self.has_source {
            context.link.event(None, Event::Log(NOTHING_SEEN.into()));
        }
        let is_answer = asked.is_some() && exit::is_answer_to_stop(exit, self.words());
        let mut failure = match monitor.processes.failed_while_stopping().filter(|_| is_answer) {
            Some((rank, exit)) => exit::failure_of(&format!("while it stopped, rank {rank}"), exit),
            None if is_answer || status.success() => return Some(Ok(())),
            None => exit::failure_of("the job", exit),
        };
        if let Some(file) = output {
            failure.message += &format!("; its output is in {}", file.display());
        }
        Some(Err(failure))
    }
}

/// Adds a GPU's datasheet peak. Measuring it would delay the job and take its memory.
fn with_datasheet_peak(device: &Device, precision: &str) -> Option<Device> {
    let peak = peak_flops(&device.name, precision)?;
    let (peak_flops, peak_origin) = (Some(peak as u64), Some(PeakOrigin::Datasheet));
    Some(Device { peak_flops, peak_origin, ..device.clone() })
}

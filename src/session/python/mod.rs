//! Starts somebody's command with the Python agent in it, and stands between it and its signals.

mod agent;
mod output;
mod signals;

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::low_level::signal_name;

use self::output::Output;
use self::signals::{Witness, signal_descendants};
use super::launcher::{Ending, Launcher, Site, Stop};
use crate::failure::Failure;
use crate::plan::peak::datasheet_peak;
use crate::protocol::{Device, Event, PeakOrigin, RunInfo};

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
    /// After a `stop`: what the processes that the job leaves behind get.
    stopped_with: Option<Signal>,
}

struct Running {
    child: Child,
    site: Site,
    witness: Witness,
    /// `None` where the job writes to dstop's own streams.
    output: Option<Output>,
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
            stopped_with: None,
        }
    }

    fn words(&self) -> impl Iterator<Item = &OsString> {
        [&self.program].into_iter().chain(&self.arguments)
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
        let name = Path::new(script.unwrap_or(&self.program)).file_stem().unwrap_or_default();
        RunInfo { name: Some(name.to_string_lossy().into()), ..RunInfo::default() }
    }

    fn start(&mut self, site: Site) -> Result<(), Failure> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        let unwritable = |folder: &Path, error: io::Error| {
            Failure::run(format!("cannot write in {}: {error}", folder.display()))
        };
        agent::install(&site.private.join("agent"), &site.socket, &mut command)
            .map_err(|error| unwritable(&site.private, error))?;
        let output = (!site.headless).then(|| Output::capture(&site, &mut command));
        let output = output.transpose().map_err(|error| unwritable(&site.dir, error))?;
        if !site.headless {
            command.process_group(0);
        }
        let witness = Witness::new();
        let child = command.spawn().map_err(|error| self.cannot_start(&error))?;
        self.running = Some(Running { child, site, witness, output });
        Ok(())
    }

    fn signals(&self) -> &'static [i32] {
        self.signals
    }

    fn stop(&mut self, why: Stop) -> bool {
        let Some(running) = &mut self.running else { return true };
        let job = Pid::from_child(&running.child);
        if why == Stop::Verb && !running.site.headless && !ignores_interrupts(job) {
            // As the terminal would have done, so that the job's own handler can save its work.
            self.stopped_with = Some(Signal::TERM);
            let _ = kill_process_group(job, Signal::INT);
            return true;
        }
        let signal = match why {
            Stop::Verb => Some(*self.stopped_with.insert(Signal::TERM)),
            Stop::Abort => Some(*self.stopped_with.insert(Signal::KILL)),
            Stop::Signal(number) if running.witness.saw(number) => None,
            Stop::Signal(number) => Signal::from_named_raw(number),
        };
        if let Some(signal) = signal {
            let _ = kill_process(job, signal);
        }
        true
    }

    fn observe(&mut self, rank: u32, event: &Event) {
        self.has_source = true;
        match (event, &self.running) {
            (Event::Run(RunInfo { precision: Some(precision), .. }), _) => {
                self.precision.clone_from(precision);
            }
            (Event::Report(report), _) => {
                self.steps_done = report.steps.iter().fold(self.steps_done, |n, s| n.max(s.step));
            }
            (Event::Device(device), Some(running)) if device.peak_flops.is_none() => {
                if let Some(device) = with_datasheet_peak(device, &self.precision) {
                    running.site.link.event(Some(rank), Event::Device(device));
                }
            }
            _ => {}
        }
    }

    /// A process that takes this one's place, in a sweep or after a restart, counts on from here.
    fn disconnected(&mut self, _rank: u32) {
        if let Some(running) = &self.running {
            let file = running.site.socket.with_file_name("steps-done");
            let _ = fs::write(file, self.steps_done.to_string());
        }
    }

    fn poll(&mut self) -> Option<Ending> {
        let status = self.running.as_mut()?.child.try_wait().ok()??;
        let Running { site, output, .. } = self.running.take()?;
        if let Some(signal) = self.stopped_with {
            // A shell script passes no signal on to the Python that it runs.
            signal_descendants(&site.socket, signal);
        } else if status.success() && !self.has_source {
            site.link.event(None, Event::Log(NOTHING_SEEN.into()));
        }
        if status.success() || self.stopped_with == Some(Signal::TERM) {
            return Some(Ok(()));
        }
        let mut failure = failure_of(status);
        failure.message += &output.map(|output| output.last_words()).unwrap_or_default();
        Some(Err(failure))
    }
}

/// As a job does that a script has started in the background.
fn ignores_interrupts(job: Pid) -> bool {
    let status =
        fs::read_to_string(format!("/proc/{}/status", job.as_raw_nonzero())).unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (Signal::INT.as_raw() - 1) & 1 == 1)
}

/// The agent measures no GPU, since that would make the job wait and take its memory.
fn with_datasheet_peak(device: &Device, precision: &str) -> Option<Device> {
    let half = matches!(precision, "bf16" | "fp16");
    let peak = datasheet_peak(&device.name, half).filter(|_| half || precision == "fp32")?;
    let (peak_flops, peak_origin) = (Some(peak as u64), Some(PeakOrigin::Datasheet));
    Some(Device { peak_flops, peak_origin, ..device.clone() })
}

/// With the code that a shell would give.
fn failure_of(status: ExitStatus) -> Failure {
    let (code, how) = match (status.signal(), status.code().unwrap_or(1)) {
        (Some(signal), _) => {
            let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
            (128 + signal, format!("was ended by {name}"))
        }
        (None, code) => (code, format!("exited with code {code}")),
    };
    Failure { code: code as u8, message: format!("the job {how}") }
}

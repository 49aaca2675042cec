//! Starts a run's supervisor: its folder, its socket, its signals and its job.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use crossbeam_channel::bounded;
use signal_hook::consts::{SIGCHLD, SIGXFSZ};

use super::alerts::Alerts;
use super::clients::Clients;
use super::console::Console;
use super::event_loop::{INBOX, Supervisor};
use super::journal::Journal;
use super::launcher::{Launcher, RunContext, RunKind};
use super::link::{Inbound, Stop, SupervisorLink};
use super::run_dir::RunDir;
use super::source_reader::SourceReader;
use super::sources::Sources;
use super::{prometheus, socket};
use crate::error::{Failure, RunResult};
use crate::host::{git, gpus, load, process};
use crate::protocol::{Event, RunInfo};

pub struct Options {
    pub name: Option<String>,
    /// The absolute path of a snapshot to write at the end.
    pub snapshot: Option<PathBuf>,
    /// The kinds of finding that end the job.
    pub fail_on: Vec<String>,
    pub on_finding: Option<PathBuf>,
    pub prometheus: Option<SocketAddr>,
}

/// Runs until the launcher says that the run is over. With a screen it prints nothing.
pub fn supervise(
    Options { name, snapshot, fail_on, on_finding, prometheus }: Options,
    kind: RunKind,
    launcher: &mut dyn Launcher,
    screen: Option<UnixStream>,
) -> RunResult {
    let (sender, inbox) = bounded(INBOX);
    let link = SupervisorLink::new(sender);
    forward_signals(&launcher.signals(), link.clone());
    let source_reader = SourceReader::start(link.clone())
        .map_err(|error| Failure::run(format!("cannot open a socket: {error}")))?;
    let endpoint =
        prometheus.map(|address| prometheus::serve(address, link.clone())).transpose()?;
    let mut info = launcher.info();
    let (run_dir, listener) = RunDir::make(name.as_deref(), &info.name.unwrap_or_default())?;
    (info.name, info.dir) =
        (Some(run_dir.claim.name.clone()), Some(run_dir.dir.display().to_string()));
    let context = RunContext {
        name: run_dir.claim.name.clone(),
        socket: run_dir.claim.socket.clone(),
        private: run_dir.claim.private.clone(),
        dir: run_dir.dir.clone(),
        headless: screen.is_none(),
        link: link.clone(),
    };
    let readings = link.clone();
    let send = move |event| readings.send(Inbound::Event { rank: None, event });
    load::watch(run_dir.dir.clone(), send.clone());
    let (code, send_commit) = (Path::new(".").join(launcher.code_folder()), send.clone());
    thread::spawn(move || {
        let commit = Some(git::commit(&code)?);
        Some(send_commit(Event::Run(RunInfo { commit, ..RunInfo::default() })))
    });
    let files = [run_dir.dir.join("snapshot.json")].into_iter().chain(snapshot.clone());
    let mut supervisor = Supervisor {
        kind,
        journal: Journal::new(&run_dir.dir),
        sources: Sources::new(kind),
        clients: Clients::default(),
        console: context.headless.then(|| Console::new(kind, launcher.prints_steps())),
        gpu_variables: gpus::watch(send),
        alerts: Alerts::new(fail_on, on_finding, files.collect(), &context),
        stop_ordered: false,
        stoppers: Vec::new(),
        next_tick: Instant::now(),
        launcher,
    };
    supervisor.launcher.start(context).inspect_err(|_| run_dir.discard())?;
    supervisor.record(None, Event::Run(info));
    if let Some(address) = endpoint {
        supervisor.record(None, Event::Log(format!("metrics are at http://{address}/metrics")));
    }
    if let Some(screen) = screen {
        socket::adopt(screen, link.clone());
    }
    socket::listen(listener, source_reader, link.clone());

    let ending = supervisor.run(&inbox);
    supervisor.drain(&inbox, &link);
    supervisor.finish(ending, run_dir, snapshot, &inbox)
}

fn forward_signals(signals: &[i32], link: SupervisorLink) {
    // With SIGXFSZ handled, a file past `ulimit -f` is a failed write, as on a full disk.
    const WAKING: [i32; 2] = [SIGCHLD, SIGXFSZ];
    let signals = process::receive_signals(&[signals, &WAKING].concat());
    thread::spawn(move || {
        for signal in signals {
            link.send(if WAKING.contains(&signal) {
                Inbound::Wake
            } else {
                Inbound::Stop(Stop::Signal(signal))
            });
        }
    });
}

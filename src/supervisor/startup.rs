//! Starts a run's supervisor: its folder, its socket, its signals and its job.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use crossbeam_channel::bounded;
use signal_hook::consts::{SIGCHLD, SIGXFSZ};

use super::clients::Clients;
use super::console::Console;
use super::event_loop::{INBOX, Supervisor};
use super::journal::Journal;
use super::launcher::{Launcher, RunContext, RunKind};
use super::link::{Inbound, Stop, SupervisorLink};
use super::run_dir::RunDir;
use super::socket;
use super::source_reader::SourceReader;
use super::sources::Sources;
use crate::error::{Failure, RunResult};
use crate::host::{gpus, process};
use crate::protocol::Event;

/// Runs until the launcher says that the run is over. With a screen it prints nothing.
/// `snapshot` is the absolute path of a snapshot to write at the end.
pub fn supervise(
    name: Option<&str>,
    snapshot: Option<PathBuf>,
    kind: RunKind,
    launcher: &mut dyn Launcher,
    screen: Option<UnixStream>,
) -> RunResult {
    let (sender, inbox) = bounded(INBOX);
    let link = SupervisorLink::new(sender);
    forward_signals(&launcher.signals(), link.clone());
    let source_reader = SourceReader::start(link.clone())
        .map_err(|error| Failure::run(format!("cannot open a socket: {error}")))?;
    let mut info = launcher.info();
    let (run_dir, listener) = RunDir::make(name, &info.name.unwrap_or_default())?;
    (info.name, info.dir) =
        (Some(run_dir.claim.name.clone()), Some(run_dir.dir.display().to_string()));
    let context = RunContext {
        socket: run_dir.claim.socket.clone(),
        private: run_dir.claim.private.clone(),
        dir: run_dir.dir.clone(),
        headless: screen.is_none(),
        link: link.clone(),
    };
    let readings = link.clone();
    let mut supervisor = Supervisor {
        kind,
        journal: Journal::new(&run_dir.dir),
        sources: Sources::new(kind),
        clients: Clients::default(),
        console: context.headless.then(|| Console::new(kind)),
        gpu_variables: gpus::watch(move |event| {
            readings.send(Inbound::Event { rank: None, event })
        }),
        stop_ordered: false,
        stoppers: Vec::new(),
        next_tick: Instant::now(),
        launcher,
    };
    supervisor.launcher.start(context).inspect_err(|_| run_dir.discard())?;
    supervisor.record(None, Event::Run(info));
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

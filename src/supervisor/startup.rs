//! Starts a run's supervisor: its folder, its socket, its signals and its job.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam_channel::bounded;
use signal_hook::consts::{SIGCHLD, SIGXFSZ};
use signal_hook::iterator::Signals;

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
use crate::host::gpus;
use crate::protocol::Event;

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub name: Option<String>,
    pub headless: bool,
    /// The absolute path of the snapshot to write when the run ends.
    pub snapshot: Option<PathBuf>,
}

/// What a supervisor gets from the command that started it.
pub struct Screen {
    pub socket: UnixStream,
    /// The command's standard input, unless that is the terminal.
    pub input: Option<OwnedFd>,
}

/// Runs until the launcher says that the run is over. With a screen it prints nothing.
pub fn supervise(
    options: &RunOptions,
    kind: RunKind,
    launcher: &mut dyn Launcher,
    mut screen: Option<Screen>,
) -> RunResult {
    let (sender, inbox) = bounded(INBOX);
    let link = SupervisorLink::new(sender);
    forward_signals(launcher.signals(), link.clone())?;
    let source_reader = SourceReader::start(link.clone())
        .map_err(|error| Failure::run(format!("cannot open a socket: {error}")))?;
    let mut info = launcher.info();
    let (run_dir, listener) =
        RunDir::make(options.name.as_deref(), &info.name.unwrap_or_default())?;
    (info.name, info.dir) =
        (Some(run_dir.claim.name.clone()), Some(run_dir.dir.display().to_string()));
    let context = RunContext {
        socket: run_dir.claim.socket.clone(),
        private: run_dir.claim.private.clone(),
        dir: run_dir.dir.clone(),
        headless: screen.is_none(),
        input: screen.as_mut().and_then(|screen| screen.input.take()).map(Arc::new),
        link: link.clone(),
    };
    let mut supervisor = Supervisor {
        kind,
        journal: Journal::new(&run_dir.dir),
        sources: Sources::new(kind),
        clients: Clients::default(),
        console: context.headless.then(|| Console::new(kind)),
        gpu_variables: None,
        stop_ordered: false,
        stoppers: Vec::new(),
        next_tick: Instant::now(),
        launcher,
    };
    supervisor.launcher.start(context).inspect_err(|_| run_dir.discard())?;
    supervisor.record(None, Event::Run(info));
    if let Some(screen) = screen {
        socket::adopt(screen.socket, link.clone());
    }
    socket::listen(listener, source_reader, link.clone());
    let readings = link.clone();
    let send = move |event| readings.send(Inbound::Event { rank: None, event });
    supervisor.gpu_variables = Some(gpus::watch(send));

    let ending = supervisor.run(&inbox);
    supervisor.drain(&inbox, &link);
    supervisor.finish(ending, run_dir, options.snapshot.clone(), &inbox)
}

fn forward_signals(signals: &[i32], link: SupervisorLink) -> Result<(), Failure> {
    // With SIGXFSZ handled, a file past `ulimit -f` is a failed write, as on a full disk.
    const WAKING: [i32; 2] = [SIGCHLD, SIGXFSZ];
    let mut signals = Signals::new(signals.iter().chain(&WAKING))
        .map_err(|error| Failure::run(format!("cannot handle signals: {error}")))?;
    thread::spawn(move || {
        for signal in signals.forever() {
            link.send(if WAKING.contains(&signal) {
                Inbound::Wake
            } else {
                Inbound::Stop(Stop::Signal(signal))
            });
        }
    });
    Ok(())
}

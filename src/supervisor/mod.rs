//! The thread that owns a live run: events come in, and snapshots and commands go out.

mod clients;
mod console;
mod journal;
pub mod launcher;
pub mod lines;
mod run_dir;
mod shutdown;
mod socket;
mod sources;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGXFSZ};
use signal_hook::iterator::Signals;
pub use socket::PeerId;

use self::clients::{Clients, Requester};
use self::console::Console;
use self::journal::{Journal, stamp};
use self::launcher::{Launcher, RunContext, RunKind, Stop, SupervisorLink};
use self::run_dir::RunDir;
use self::sources::{Request, Sources};
use crate::error::{Failure, RunResult};
use crate::host::gpus;
use crate::protocol::{Answer, Command, Event, Hello, RankCommand};
use crate::transport::wire::{ClientRequest, ClientResponse, Summary};
use crate::{export, redact};

const TICK: Duration = Duration::from_millis(200);
/// The inbox's capacity. When it fills, so do sockets, and ranks drop samples; memory is bounded.
const INBOX: usize = 128;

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

pub enum Inbound {
    Source { peer: PeerId, hello: Hello, orders: Sender<RankCommand> },
    FromSource { peer: PeerId, event: Event },
    Client { peer: PeerId, responses: Sender<ClientResponse>, writer: JoinHandle<()> },
    Requested { peer: PeerId, request: ClientRequest },
    Gone { peer: PeerId },
    Event { rank: Option<u32>, event: Event },
    Stop(Stop),
    Wake,
}

struct Supervisor<'a> {
    kind: RunKind,
    launcher: &'a mut dyn Launcher,
    journal: Journal,
    sources: Sources,
    clients: Clients,
    console: Option<Console>,
    /// Sends each rank's `CUDA_VISIBLE_DEVICES` to the thread that reads the GPUs.
    gpu_variables: Option<Sender<gpus::RankVariable>>,
    stop_ordered: bool,
    /// The clients that sent `stop`. They are answered at the end, once the files are written.
    stoppers: Vec<Requester>,
    next_tick: Instant,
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
    socket::listen(listener, link.clone());
    supervisor.gpu_variables = Some({
        let link = link.clone();
        gpus::watch(move |event| link.send(Inbound::Event { rank: None, event }))
    });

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

impl Supervisor<'_> {
    fn run(&mut self, inbox: &Receiver<Inbound>) -> RunResult {
        loop {
            if let Ok(message) = inbox.recv_deadline(self.next_tick) {
                self.handle(message);
            }
            let now = Instant::now();
            if now < self.next_tick {
                continue;
            }
            self.next_tick = now + TICK;
            self.record(None, Event::Tick);
            if let Some(ending) = self.launcher.poll(self.journal.profile()) {
                return ending;
            }
            self.answer();
            if let Some(console) = &mut self.console {
                console.tick(&mut self.journal);
            }
        }
    }

    fn handle(&mut self, message: Inbound) {
        match message {
            Inbound::Source { peer, hello, orders } => match self
                .sources
                .admit(peer, &hello, orders)
            {
                Ok(()) => self.hear(hello.rank, Event::Hello(hello)),
                Err(why) => self
                    .record(None, Event::Log(format!("not watching process {}: {why}", hello.pid))),
            },
            Inbound::FromSource { peer, event } => {
                if let Some(rank) = self.sources.rank(peer) {
                    self.hear(rank, event);
                }
            }
            Inbound::Client { peer, responses, writer } => {
                self.clients.add(peer, responses, writer)
            }
            Inbound::Requested { peer, request } => {
                self.take(peer, request);
                self.answer();
            }
            Inbound::Gone { peer } => {
                self.clients.remove(peer);
                if let Some(rank) = self.sources.remove(peer) {
                    self.record(Some(rank), Event::Disconnected);
                    self.launcher.disconnected(rank);
                }
            }
            Inbound::Event { rank, event } => {
                if let Some(rank) = rank {
                    self.launcher.observe(rank, &event);
                }
                if matches!(event, Event::Exited(_)) {
                    self.next_tick = Instant::now();
                }
                self.record(rank, event);
            }
            Inbound::Stop(why) => self.stop(why),
            Inbound::Wake => self.next_tick = Instant::now(),
        }
    }

    fn hear(&mut self, rank: u32, event: Event) {
        self.launcher.observe(rank, &event);
        match event {
            Event::Placement(placement) => {
                let variable = (rank, placement.visible_devices);
                let _ = self.gpu_variables.as_ref().map(|gpus| gpus.send(variable));
            }
            Event::Reply { id, mut outcome } => {
                if let Err(failure) = &mut outcome {
                    redact::failure(failure);
                }
                self.sources.answer(rank, id, outcome);
                self.answer();
            }
            Event::Trace(spans) => self.sources.add_trace(rank, &spans),
            Event::Hooks(_) => {
                self.sources.note_inventory(rank);
                self.record(Some(rank), event);
            }
            _ => self.record(Some(rank), event),
        }
    }

    fn record(&mut self, rank: Option<u32>, mut event: Event) {
        redact::event(&mut event);
        let record = stamp(rank, event);
        let lines = self.journal.add(&record);
        if let Some(console) = &mut self.console {
            console.observe(&record);
        }
        lines.into_iter().for_each(|line| self.record(None, Event::Log(line)));
    }

    fn take(&mut self, peer: PeerId, request: ClientRequest) {
        match request {
            ClientRequest::Summary => {
                let profile = self.journal.profile();
                let summary = Summary {
                    pid: std::process::id(),
                    state: profile.state(),
                    step: profile.step(),
                    total_steps: profile.run().total_steps,
                    ranks: self.sources.world(),
                    model: profile.run().model.clone(),
                    dir: profile.run().dir.clone(),
                };
                self.clients.respond(peer, ClientResponse::Summary(summary));
            }
            ClientRequest::Snapshot => {
                self.clients.respond(peer, ClientResponse::Snapshot(self.journal.snapshot()))
            }
            ClientRequest::Watch => self.clients.watch(peer),
            ClientRequest::Pulse => self.clients.pulse(peer, &mut self.journal),
            ClientRequest::Hooks => self.clients.want_hooks(peer),
            ClientRequest::Command { ticket, command: Command::Stop } => {
                self.stoppers.push(Requester { peer, ticket });
                self.stop(Stop::Verb);
            }
            ClientRequest::Command { ticket, command } => {
                self.order(Requester { peer, ticket }, command, None)
            }
            ClientRequest::Trace { ticket, file, steps } => {
                self.order(Requester { peer, ticket }, Command::Trace { steps }, Some(file));
            }
            ClientRequest::Abort => self.stop(Stop::Abort),
        }
    }

    fn order(&mut self, requester: Requester, command: Command, trace: Option<PathBuf>) {
        if let Err(refusal) = self.sources.order(command, Some(requester), trace) {
            self.clients.reply(requester, Err(refusal), &mut self.journal);
        }
    }

    fn stop(&mut self, why: Stop) {
        if !self.launcher.stop(why) && !std::mem::replace(&mut self.stop_ordered, true) {
            let _ = self.sources.order(Command::Stop, None, None);
            let hint = if why == Stop::Signal(SIGINT) {
                "; Ctrl-C again ends the run at once"
            } else {
                ""
            };
            self.record(None, Event::Log(format!("stopping after this step{hint}")));
        }
        self.next_tick = Instant::now();
    }

    /// Sends the commands that can be sent, and every answer that is ready.
    fn answer(&mut self) {
        for request in self.sources.advance() {
            self.complete(request);
        }
        self.clients.serve(&mut self.journal, self.sources.inventory_known());
    }

    fn complete(&mut self, request: Request) {
        let Some(requester) = request.requester else { return };
        let outcome = request.outcome().and_then(|answer| {
            let Some((file, spans)) = request.trace else { return Ok(answer) };
            export::write_trace(&file, &spans, self.journal.profile())?;
            Ok(Answer::new(format!("wrote {}", file.display())))
        });
        self.clients.reply(requester, outcome, &mut self.journal);
    }
}

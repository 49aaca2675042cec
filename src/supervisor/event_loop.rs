//! The thread that owns a live run: events come in, and snapshots and commands go out.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use signal_hook::consts::SIGINT;

use super::alerts::Alerts;
use super::clients::{Clients, Requester};
use super::console::Console;
use super::journal::Journal;
use super::launcher::{Launcher, RunKind};
use super::link::{Inbound, PeerId, Stop};
use super::sources::{Request, Sources};
use crate::error::RunResult;
use crate::host::{gpus, unix_ns};
use crate::protocol::{Answer, ClientRequest, Command, Event, Record};
use crate::transport::wire::{ClientResponse, Summary};
use crate::{export, redact};

const TICK: Duration = Duration::from_millis(200);
/// The inbox's capacity. When it fills, so do sockets, and ranks drop samples; memory is bounded.
pub const INBOX: usize = 128;

pub struct Supervisor<'a> {
    pub kind: RunKind,
    pub launcher: &'a mut dyn Launcher,
    pub journal: Journal,
    pub sources: Sources,
    pub clients: Clients,
    pub console: Option<Console>,
    pub alerts: Alerts,
    /// Sends each rank's `CUDA_VISIBLE_DEVICES` to the thread that reads the GPUs.
    pub gpu_variables: Sender<gpus::RankVariable>,
    pub stop_ordered: bool,
    /// The clients that sent `stop`. They are answered at the end, once the files are written.
    pub stoppers: Vec<Requester>,
    pub next_tick: Instant,
}

impl Supervisor<'_> {
    pub fn run(&mut self, inbox: &Receiver<Inbound>) -> RunResult {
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
            let ending = self.launcher.poll(&self.journal.profile);
            self.record_launchers_events();
            if let Some(ending) = ending {
                return ending;
            }
            self.answer();
            if self.launcher.is_led() {
                continue;
            }
            let stop = self.alerts.tick(&mut self.journal);
            if let Some(console) = &mut self.console {
                console.tick(&mut self.journal, stop.is_some());
            }
            stop.into_iter().for_each(|why| self.stop(why));
        }
    }

    pub fn handle(&mut self, message: Inbound) {
        match message {
            Inbound::Source { peer, hello, orders } => {
                if let Err(why) = self.sources.admit(peer, &hello, orders) {
                    let line = format!("not watching process {}: {why}", hello.pid);
                    return self.record(None, Event::Log(line));
                }
                self.hear(hello.rank, Event::Hello(hello));
            }
            Inbound::FromSource { peer, event } => {
                if let Some(&rank) = self.sources.ranks.get(&peer) {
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
                    self.hear(rank, Event::Disconnected);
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
            Inbound::Relayed { rank, order } => self.sources.pass_on(rank, order),
            Inbound::Snapshot(reply) => _ = reply.send(self.journal.snapshot()),
            Inbound::Stop(why) => self.stop(why),
            Inbound::Wake => self.next_tick = Instant::now(),
        }
    }

    fn hear(&mut self, rank: u32, event: Event) {
        self.launcher.observe(rank, &event);
        match event {
            Event::Placement(it) => _ = self.gpu_variables.send((rank, it.visible_devices)),
            Event::Reply { id, mut outcome } => {
                if let Err(failure) = &mut outcome {
                    redact::failure(failure);
                }
                self.sources.answer(rank, id, outcome);
                self.answer();
            }
            Event::Trace(spans) => self.sources.add_trace(rank, &spans),
            Event::Hooks(_) => {
                self.sources.with_inventory.insert(rank);
                self.record(Some(rank), event);
            }
            _ => self.record(Some(rank), event),
        }
    }

    pub fn record_launchers_events(&mut self) {
        self.launcher.take_events().into_iter().for_each(|(rank, event)| self.record(rank, event));
    }

    pub fn record(&mut self, rank: Option<u32>, mut event: Event) {
        redact::event(&mut event);
        let record = Record { at_ns: unix_ns(), rank, event };
        let events = self.journal.add(&record);
        if let Some(console) = &mut self.console {
            console.observe(&record);
        }
        events.into_iter().for_each(|event| self.record(None, event));
    }

    fn take(&mut self, peer: PeerId, request: ClientRequest) {
        match request {
            ClientRequest::Summary => {
                let snapshot = self.journal.snapshot();
                let (profile, worst) = (&self.journal.profile, snapshot.findings.first());
                let summary = Summary {
                    pid: std::process::id(),
                    state: profile.state(),
                    step: profile.step,
                    total_steps: profile.run.total_steps,
                    ranks: self.sources.world,
                    model: profile.run.model.clone(),
                    dir: profile.run.dir.clone(),
                    loss: snapshot.steps.last().and_then(|step| step.loss),
                    step_ns: snapshot.rates.step_ns.map(|time| time.mean),
                    finding: worst.filter(|it| !it.past).map(|it| it.kind.clone()),
                    watched: self.launcher.pids(),
                };
                self.clients.respond(peer, ClientResponse::Summary(summary));
            }
            ClientRequest::Snapshot | ClientRequest::Watch | ClientRequest::Hooks => {
                self.clients.note(peer, &request)
            }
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
            ClientRequest::Seek(_) => {}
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
    pub fn answer(&mut self) {
        for request in self.sources.advance() {
            self.complete(request);
        }
        self.clients.serve(&mut self.journal, || self.sources.inventory_known());
    }

    fn complete(&mut self, request: Request) {
        let Some(requester) = request.requester else { return };
        let outcome = request.outcome().and_then(|answer| {
            let Some((file, spans)) = request.trace else { return Ok(answer) };
            export::write_trace(&file, &spans, &self.journal.profile)?;
            Ok(Answer::new(format!("wrote {}", file.display())))
        });
        self.clients.reply(requester, outcome, &mut self.journal);
    }
}

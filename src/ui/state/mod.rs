//! What the screen remembers, and how keys and updates change it. No drawing, no I/O, no clock.

mod actions;
mod baseline;
mod commands;
mod form;
mod inventory;
mod notices;
mod outline;
mod position;

use std::path::PathBuf;
use std::sync::Arc;

pub use baseline::{Baseline, Changes};
pub use form::{Field, Form, Sampler};
pub use inventory::{HookSort, Inventory};
pub use notices::{Notice, Notices};
pub use outline::{Outline, Sort};
pub use position::{Cursor, Motion, Replay, Scroll, Zoom};

use super::Exit;
use super::digest::Digest;
use super::intake::Digested;
use crate::client::feed::ClientRequest;
use crate::client::feed::{Origin, Update};
use crate::profile::{ModuleRow, Snapshot};
use crate::protocol::{Bytes, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Modules,
    Hooks,
    Timeline,
    Memory,
    Metrics,
    Findings,
    Log,
    Config,
}

impl View {
    /// A view's digit is its place here, whether or not the others are offered.
    pub const ALL: [Self; 8] = [
        Self::Modules,
        Self::Hooks,
        Self::Timeline,
        Self::Memory,
        Self::Metrics,
        Self::Findings,
        Self::Log,
        Self::Config,
    ];
}

/// Whether this command started the run, and so whether interrupting it stops the run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Owner,
    Visitor,
}

pub enum Dialog {
    Help(Scroll),
    Quit,
    Filter(Form),
    Attach(Form),
    Generate,
}

/// What the event loop is to do on the screen's behalf.
#[derive(Debug, PartialEq)]
pub enum Effect {
    Send(ClientRequest),
    Write { ticket: u64, snapshot: Arc<Snapshot>, file: PathBuf },
    Exit(Exit),
}

pub struct App {
    pub origin: Origin,
    role: Role,
    /// The snapshot on screen, which falls behind `latest` while the view is frozen.
    pub snapshot: Arc<Snapshot>,
    pub latest: Arc<Snapshot>,
    /// The digests of `snapshot` and `latest`.
    pub digest: Arc<Digest>,
    latest_digest: Arc<Digest>,
    pub frozen: bool,
    pub closed: bool,
    pub view: View,
    /// Whether the selected module's detail covers the view.
    pub detail: bool,
    pub dialog: Option<Dialog>,
    pub outline: Outline,
    pub inventory: Inventory,
    pub finding: Cursor,
    /// The scroll position of the view on screen, if that view has no selection.
    pub scroll: Scroll,
    pub zoom: Zoom,
    pub whole_run: bool,
    pub log_filter: String,
    /// The snapshot whose log is shown while the user has scrolled back, so that it stands still.
    pub held_log: Option<Arc<Snapshot>>,
    pub sampler: Sampler,
    pub replay: Replay,
    pub notices: Notices,
    /// The ticket of the request to stop, whose answer closes the screen.
    pub stopping: Option<u64>,
    effects: Vec<Effect>,
}

impl App {
    pub fn new(origin: Origin, role: Role) -> Self {
        Self {
            origin,
            role,
            snapshot: Arc::default(),
            latest: Arc::default(),
            digest: Arc::default(),
            latest_digest: Arc::default(),
            frozen: false,
            closed: false,
            view: View::Modules,
            detail: false,
            dialog: None,
            outline: Outline::default(),
            inventory: Inventory::default(),
            finding: Cursor::default(),
            scroll: Scroll::default(),
            zoom: Zoom::default(),
            whole_run: false,
            log_filter: String::new(),
            held_log: None,
            sampler: Sampler::default(),
            replay: Replay::default(),
            notices: Notices::default(),
            stopping: None,
            effects: Vec::new(),
        }
    }

    pub fn receive(&mut self, update: Digested) {
        match update {
            Update::Snapshot(digest) => {
                (self.latest, self.latest_digest) = (digest.snapshot.clone(), digest);
                self.catch_up();
            }
            Update::Position { frame, frames } => self.replay.arrive(frame, frames),
            Update::Reply { ticket, outcome } => {
                if self.stopping.take_if(|stop| *stop == ticket).is_some() && outcome.is_ok() {
                    self.effects.push(Effect::Exit(Exit::Ended));
                }
                let sampled = self.sampler.answer(ticket, &outcome);
                self.notices.answer(ticket, outcome, sampled);
            }
            Update::Closed => {
                self.closed = true;
                for ticket in self.notices.sent() {
                    let outcome = Err(crate::error::Failure::run("the run ended first"));
                    self.sampler.answer(ticket, &outcome);
                    self.notices.answer(ticket, outcome, false);
                }
            }
        }
        if self.stopping.is_some() && !self.is_running() {
            self.effects.push(Effect::Exit(Exit::Ended));
        }
    }

    /// Sets how many rows the tree has room for.
    pub fn resize(&mut self, rows: usize) {
        self.outline.fit(rows);
    }

    pub fn awaits_tick(&self) -> bool {
        self.replay.playing || self.notices.is_ageing()
    }

    /// Returns whether anything on screen has changed.
    pub fn tick(&mut self) -> bool {
        let playing = self.replay.playing;
        if let Some(frame) = self.replay.advance() {
            self.effects.push(Effect::Send(ClientRequest::Seek(frame)));
        }
        self.notices.age() || playing != self.replay.playing
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// What closing the screen means when nobody chose to stop the run.
    pub fn leaving(&self) -> Exit {
        if self.is_running() && self.stopping.is_none() { Exit::LeftRunning } else { Exit::Ended }
    }

    pub fn is_running(&self) -> bool {
        let over = matches!(self.latest.state, State::Finished | State::Failed);
        self.origin == Origin::Live && !self.closed && !over
    }

    pub fn takes(&self, verb: &str) -> bool {
        self.is_running() && self.latest.verbs.iter().any(|offered| offered == verb)
    }

    pub fn attaches(&self, kind: &str) -> bool {
        self.takes("attach") && self.latest.kinds.iter().any(|offered| offered == kind)
    }

    /// A view is left out once steps have shown that the source has nothing for it.
    pub fn offers(&self, view: View) -> bool {
        let Snapshot { step, phases, ranks, .. } = &*self.snapshot;
        let has_figures = match view {
            View::Timeline => !phases.is_empty() || ranks.iter().any(|r| r.timeline.is_some()),
            View::Memory => {
                self.attaches("memory")
                    || ranks.iter().any(|rank| rank.bytes != Bytes::default())
                    || self.digest.has_memory()
            }
            _ => true,
        };
        has_figures || *step == 0 || view == self.view
    }

    /// Whether this view is on screen with no detail over it.
    pub fn shows(&self, view: View) -> bool {
        self.view == view && !self.detail
    }

    pub fn shows_tree(&self) -> bool {
        self.shows(View::Modules) || self.shows(View::Memory)
    }

    /// The module that keys act on.
    pub fn module(&self) -> Option<&ModuleRow> {
        self.module_index().map(|index| &self.snapshot.modules[index])
    }

    pub fn module_index(&self) -> Option<usize> {
        let path = match self.view {
            _ if self.detail || self.shows_tree() => return self.outline.selected(),
            View::Hooks => &self.inventory.selected()?.info.module,
            View::Findings => self.snapshot.findings.get(self.finding.at())?.module.as_ref()?,
            _ => return None,
        };
        self.digest.tree.find(path)
    }

    /// The filter of the view on screen.
    pub fn filter(&self) -> &str {
        match self.view {
            _ if self.detail => "",
            View::Modules | View::Memory => self.outline.filter(),
            View::Hooks => self.inventory.filter(),
            View::Log => &self.log_filter,
            _ => "",
        }
    }

    fn catch_up(&mut self) {
        if self.frozen {
            return;
        }
        let old = std::mem::replace(&mut self.snapshot, self.latest.clone());
        let findings = &self.snapshot.findings;
        let same = old
            .findings
            .get(self.finding.at())
            .and_then(|was| findings.iter().position(|now| now.subject() == was.subject()));
        self.finding.place(same, findings.len());
        self.digest = self.latest_digest.clone();
        self.outline.refresh(self.digest.clone());
        self.inventory.refresh(self.digest.clone());
    }
}

/// A filter that finds its text anywhere, in any case. With a star, it matches the first text.
pub fn filter_by(filter: &str) -> impl Fn(&[&str]) -> bool {
    let pattern = filter.contains('*').then(|| crate::pattern::Pattern::new(filter));
    let holds = |text: &&str| {
        let mut parts = text.as_bytes().windows(filter.len());
        parts.any(|part| part.eq_ignore_ascii_case(filter.as_bytes()))
    };
    move |texts| match &pattern {
        Some(pattern) => pattern.matches(texts[0]),
        None => filter.is_empty() || texts.iter().any(holds),
    }
}

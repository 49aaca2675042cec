//! The state of the whole screen, and what a view tells it about itself.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::{Cursor, Form, Inventory, Notices, Outline, Replay, Sampler, Scroll, Zoom};
use crate::client::feed::{Origin, Update};
use crate::profile::{ModuleRow, Snapshot};
use crate::protocol::{ClientRequest, State};
use crate::ui::digest::Digest;
use crate::ui::widgets::paint::Area;

/// One tab of the screen. Each file in the list in `views/mod.rs` has one, as `VIEW`.
pub struct View {
    pub name: &'static str,
    pub key: char,
    pub draw: fn(&App, &mut Buffer, Area),
    /// The rows that `App::cursor` moves over. If there are none, keys move `App::scroll`.
    pub rows: fn(&Snapshot) -> Vec<ListRow>,
    /// Whether the source has anything for the view. If not, its tab goes after the first step.
    pub has_content: fn(&App) -> bool,
    /// Whether the tab waits for content even before the first step, as most runs never have any.
    pub is_rare: bool,
    /// A count that makes the tab stand out, unless it is 0.
    pub alarms: fn(&Snapshot) -> usize,
    pub controls: Controls,
}

impl View {
    pub const fn new(name: &'static str, key: char, draw: fn(&App, &mut Buffer, Area)) -> Self {
        let controls = Controls::Plain;
        Self {
            name,
            key,
            draw,
            rows: |_| Vec::new(),
            has_content: |_| true,
            is_rare: false,
            alarms: |_| 0,
            controls,
        }
    }
}

pub struct ListRow {
    /// The selection follows this from one snapshot to the next.
    pub id: String,
    /// The module that Enter opens, and that the keys for hooks act on.
    pub module: Option<String>,
}

/// The set of keys that a view has beyond those for moving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Controls {
    Plain,
    Modules,
    Memory,
    Hooks,
    Timeline,
    Metrics,
    Log,
}

/// How the user left the screen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The run is over or has been told to stop, or the feed was a file.
    Ended,
    /// The user chose to leave training running, or the terminal went away.
    LeftRunning,
    /// A second Ctrl-C: end the run at once.
    Abort,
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
    pub(super) role: Role,
    /// The snapshot on screen, which falls behind `latest` while the view is frozen.
    pub snapshot: Arc<Snapshot>,
    pub latest: Arc<Snapshot>,
    /// The digest of `snapshot`.
    pub digest: Arc<Digest>,
    pub frozen: bool,
    pub closed: bool,
    /// The views, in the order of their tabs. The screen opens on the first.
    pub views: &'static [View],
    pub view: &'static View,
    /// Where each tab was last drawn, with its view's key.
    pub tabs: RefCell<Vec<(Rect, char)>>,
    /// Whether the selected module's detail covers the view.
    pub detail: bool,
    pub dialog: Option<Dialog>,
    pub outline: Outline,
    pub inventory: Inventory,
    /// Each view's selection among its `rows`, by the view's key.
    pub(super) cursors: BTreeMap<char, Cursor>,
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
    pub(super) effects: Vec<Effect>,
}

impl App {
    pub fn new(origin: Origin, role: Role, views: &'static [View]) -> Self {
        Self {
            origin,
            role,
            snapshot: Arc::default(),
            latest: Arc::default(),
            digest: Arc::default(),
            frozen: false,
            closed: false,
            views,
            view: &views[0],
            tabs: RefCell::default(),
            detail: false,
            dialog: None,
            outline: Outline::default(),
            inventory: Inventory::default(),
            cursors: views.iter().map(|view| (view.key, Cursor::default())).collect(),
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

    pub fn receive(&mut self, update: Update) {
        match update {
            Update::Snapshot(snapshot) => {
                self.latest = snapshot;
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
        let frame = self.replay.advance();
        self.seek(frame);
        self.notices.age() || playing != self.replay.playing
    }

    pub(super) fn seek(&mut self, frame: Option<usize>) {
        self.effects.extend(frame.map(|frame| Effect::Send(ClientRequest::Seek(frame))));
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

    pub fn offers(&self, view: &View) -> bool {
        let is_expected = self.snapshot.step == 0 && !view.is_rare;
        (view.has_content)(self) || is_expected || view.key == self.view.key
    }

    /// Whether a view with these controls is on screen with no detail over it.
    pub fn shows(&self, controls: Controls) -> bool {
        self.view.controls == controls && !self.detail
    }

    /// The selection among the `rows` of the view on screen.
    pub fn cursor(&self) -> &Cursor {
        &self.cursors[&self.view.key]
    }

    pub fn shows_tree(&self) -> bool {
        self.shows(Controls::Modules) || self.shows(Controls::Memory)
    }

    /// The module that keys act on.
    pub fn module(&self) -> Option<&ModuleRow> {
        self.module_index().map(|index| &self.snapshot.modules[index])
    }

    pub fn module_index(&self) -> Option<usize> {
        if self.detail || self.shows_tree() {
            self.outline.selected()
        } else if self.shows(Controls::Hooks) {
            self.digest.tree.find(&self.inventory.selected()?.info.module)
        } else {
            let rows = (self.view.rows)(&self.snapshot);
            self.digest.tree.find(rows.get(self.cursor().at())?.module.as_ref()?)
        }
    }

    pub fn has_frozen_parameters(&self) -> bool {
        self.module().is_some_and(|module| module.info.trainable < module.info.params)
    }

    /// The filter of the view on screen.
    pub fn filter(&self) -> &str {
        match self.view.controls {
            _ if self.detail => "",
            Controls::Modules | Controls::Memory => self.outline.filter(),
            Controls::Hooks => self.inventory.filter(),
            Controls::Log => &self.log_filter,
            _ => "",
        }
    }

    pub(super) fn catch_up(&mut self) {
        if self.frozen {
            return;
        }
        let old = std::mem::replace(&mut self.snapshot, self.latest.clone());
        for view in self.views {
            let (before, rows) = ((view.rows)(&old), (view.rows)(&self.snapshot));
            let cursor = self.cursors.entry(view.key).or_default();
            let same =
                before.get(cursor.at()).and_then(|was| rows.iter().position(|it| it.id == was.id));
            // A selection at the top stays there, since a new first row is the most urgent.
            cursor.place(same.filter(|_| cursor.at() > 0), rows.len());
        }
        self.digest = Arc::new(self.digest.next(self.latest.clone()));
        self.outline.refresh(self.digest.clone());
        self.inventory.refresh(self.digest.clone());
    }
}

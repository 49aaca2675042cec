//! One row of the key table: where its keys work, what they need, and what they are called.

use crossterm::event::KeyCode;

use super::{Action, RunAction};
use crate::client::feed::Origin;
use crate::protocol::State;
use crate::ui::state::{App, Controls, Dialog, View};

/// Stands for Ctrl-C in the table.
pub const CTRL_C: KeyCode = KeyCode::Char('\u{3}');

/// Where on the screen a key works.
#[derive(Clone, Copy)]
pub enum KeyContext {
    Always,
    /// Any view with no dialog open. The variants down to `In` also need no dialog to be open.
    Views,
    Tree,
    /// The tree, or a module's detail.
    Figures,
    Sortable,
    Filterable,
    /// Wherever a module is selected.
    Module,
    Openable,
    /// Wherever there is something to go back from.
    Inside,
    Detail,
    In(Controls),
    /// The views and the help.
    Scrollable,
    Help,
    Dialog,
    Quit,
    Form,
    Fields,
    Samples,
}

/// What the source must offer for a key to exist at all.
#[derive(Clone, Copy)]
pub enum Requirement {
    Nothing,
    Running,
    Verb(&'static str),
    Kind(&'static str),
    AnyKind,
    From(Origin),
    /// A live run or a recording.
    Stream,
}

pub struct Section {
    pub title: &'static str,
    pub bindings: &'static [Binding],
}

pub struct Binding {
    /// The keys, or none for the row that stands for the views' own keys.
    pub keys: &'static [(KeyCode, Action)],
    pub help: &'static str,
    pub context: KeyContext,
    pub need: Requirement,
    /// The key's label in the footer, and its priority when room is short.
    pub hint: Option<(&'static str, u8)>,
}

impl Binding {
    pub fn is_offered(&self, app: &App) -> bool {
        match self.need {
            Requirement::Nothing => true,
            Requirement::Running => app.is_running(),
            Requirement::Verb(verb) => app.takes(verb),
            Requirement::Kind(kind) => app.attaches(kind),
            Requirement::AnyKind => app.takes("attach") && !app.latest.kinds.is_empty(),
            Requirement::From(origin) => app.origin == origin,
            Requirement::Stream => app.origin != Origin::Snapshot,
        }
    }

    pub fn works(&self, app: &App) -> bool {
        let form =
            matches!(app.dialog, Some(Dialog::Filter(_) | Dialog::Attach(_) | Dialog::Generate));
        let sortable = app.shows_tree() || app.shows(Controls::Hooks);
        let here = match (self.context, &app.dialog) {
            (KeyContext::Always, _)
            | (KeyContext::Views, None)
            | (KeyContext::Scrollable, None | Some(Dialog::Help(_)))
            | (KeyContext::Help, Some(Dialog::Help(_)))
            | (KeyContext::Dialog, Some(_))
            | (KeyContext::Quit, Some(Dialog::Quit))
            | (KeyContext::Fields, Some(Dialog::Attach(_) | Dialog::Generate))
            | (KeyContext::Samples, Some(Dialog::Generate)) => true,
            (KeyContext::Form, _) => form,
            (KeyContext::Tree, None) => app.shows_tree(),
            (KeyContext::Figures, None) => app.shows_tree() || app.detail,
            (KeyContext::Sortable, None) => sortable,
            (KeyContext::Filterable, None) => sortable || app.shows(Controls::Log),
            (KeyContext::Module, None) => app.module().is_some(),
            (KeyContext::Openable, None) => !app.detail && app.module().is_some(),
            (KeyContext::Inside, None) => !app.shows(Controls::Modules) || !app.filter().is_empty(),
            (KeyContext::Detail, None) => app.detail,
            (KeyContext::In(controls), None) => app.shows(controls),
            _ => false,
        };
        here && self.is_offered(app)
    }

    pub fn keys(&self, views: &[View]) -> Vec<(KeyCode, Action)> {
        let of_view = |(index, view): (_, &View)| (KeyCode::Char(view.key), Action::Show(index));
        if self.keys.is_empty() {
            views.iter().enumerate().map(of_view).collect()
        } else {
            self.keys.into()
        }
    }

    /// The names of the keys, as in `s S` or `1-8`.
    pub fn names(&self, views: &[View]) -> Vec<String> {
        match &self.keys(views)[..] {
            [(first, Action::Show(_)), .., (last, _)] => vec![format!("{first}-{last}")],
            keys => keys.iter().map(|(key, _)| name(*key)).collect(),
        }
    }

    /// The key's label and priority. A key that toggles is named for what it would do now.
    pub fn word(&self, app: &App) -> Option<(&'static str, u8)> {
        let (word, priority) = self.hint?;
        Some(match self.keys[0].1 {
            Action::Run(RunAction::Pause) if app.latest.state == State::Paused => ("resume", 8),
            Action::Run(RunAction::Step) if app.latest.state == State::Paused => (word, 8),
            Action::Run(RunAction::Shard) if app.latest.unsharded => ("reshard", 8),
            Action::Run(RunAction::Freeze) if app.has_frozen_parameters() => ("unfreeze", priority),
            Action::Run(RunAction::Probe("memory")) if app.shows(Controls::Memory) => (word, 8),
            Action::Run(RunAction::Probe(_)) if app.detail => (word, 7),
            Action::Back if app.dialog.is_none() && !app.detail && app.filter().is_empty() => {
                return None;
            }
            Action::FreezeView if app.frozen => ("follow", 8),
            Action::SelfFigures if app.outline.own => ("inclusive", 6),
            Action::Baseline if app.outline.baseline.is_some() => ("unmark", 6),
            Action::WholeRun if app.whole_run => ("recent", priority),
            Action::Play if app.replay.playing => ("pause", priority),
            _ => (word, priority),
        })
    }
}

fn name(key: KeyCode) -> String {
    match key {
        CTRL_C => "Ctrl-C",
        KeyCode::Up => "↑",
        KeyCode::Down => "↓",
        KeyCode::Left => "←",
        KeyCode::Right => "→",
        KeyCode::PageUp => "PgUp",
        KeyCode::PageDown => "PgDn",
        KeyCode::BackTab => "Shift-Tab",
        KeyCode::Enter => "Enter",
        _ => return key.to_string(),
    }
    .into()
}

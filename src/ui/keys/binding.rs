//! One row of the key table: where its keys work, what they need, and what they are called.

use crossterm::event::KeyCode;

use super::conditions::Condition;
use super::{Action, RunAction};
use crate::protocol::State;
use crate::ui::state::{App, Controls, View};

/// Stands for Ctrl-C in the table.
pub const CTRL_C: KeyCode = KeyCode::Char('\u{3}');

pub struct Section {
    pub title: &'static str,
    pub bindings: &'static [Binding],
}

pub struct Binding {
    /// The keys, or none for the row that stands for the views' own keys.
    pub keys: &'static [(KeyCode, Action)],
    pub help: &'static str,
    /// Where on the screen the keys work.
    pub context: Condition,
    /// What the source must offer for the keys to exist at all.
    pub need: Condition,
    /// The key's label in the footer, and its priority when room is short.
    pub hint: Option<(&'static str, u8)>,
}

impl Binding {
    pub fn is_offered(&self, app: &App) -> bool {
        (self.need)(app)
    }

    pub fn keys(&self, views: &[View]) -> Vec<(KeyCode, Action)> {
        let of_view = |(index, view): (_, &View)| (KeyCode::Char(view.key), Action::Show(index));
        if self.keys.is_empty() {
            views.iter().enumerate().map(of_view).collect()
        } else {
            self.keys.into()
        }
    }

    /// The names of the keys, as in `s S` or `1-9 0`.
    pub fn names(&self, views: &[View]) -> Vec<String> {
        if !self.keys.is_empty() {
            return self.keys.iter().map(|(key, _)| name(*key)).collect();
        }
        let runs = views.chunk_by(|a, b| u32::from(a.key) + 1 == u32::from(b.key));
        let of_run = |run: &[View]| match run {
            [first, .., last] => format!("{}-{}", first.key, last.key),
            _ => run[0].key.into(),
        };
        runs.map(of_run).collect()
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

//! The keys that work at this moment.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::binding::{Binding, CTRL_C};
use super::{Action, SECTIONS};
use crate::ui::state::App;

pub fn action(app: &App, key: KeyEvent) -> Option<Action> {
    let code = match key.modifiers.contains(KeyModifiers::CONTROL) {
        true => (key.code == KeyCode::Char('c')).then_some(CTRL_C)?,
        false => key.code,
    };
    working(app)
        .flat_map(|binding| binding.keys(app.views))
        .find(|(key, _)| *key == code)
        .map(|key| key.1)
}

/// The keys, word and priority of each entry of the footer.
pub fn hints(app: &App) -> impl Iterator<Item = (String, &'static str, u8)> {
    working(app).filter_map(|binding| {
        let (word, priority) = binding.word(app)?;
        let pair = match binding.keys[0].1 {
            Action::Sideways(_) | Action::Deeper(_) | Action::Seek(_) | Action::Move(_) => 2,
            _ => 1,
        };
        Some((binding.names(app.views)[..pair].join(" "), word, priority))
    })
}

fn working(app: &App) -> impl Iterator<Item = &'static Binding> {
    let bindings = SECTIONS.iter().flat_map(|section| section.bindings);
    bindings.filter(|binding| (binding.context)(app) && binding.is_offered(app))
}

//! The bottom of the screen: what became of the last command, and the keys that work now.

use super::{dialogs, names};
use crate::ui::keys;
use crate::ui::state::{App, Dialog, Notice};
use crate::ui::theme::{ACCENT, BAD, GOOD, RULE, WARNING, dim, plain, strong, tint};
use crate::ui::widgets::lines::{blank, clip, fitting, hanging, join};
use crate::ui::widgets::{Line, row};

/// The footer's height, unless a notice needs more than one line.
pub const HEIGHT: usize = 2;
const LONGEST_NOTICE: usize = 6;

pub fn lines(app: &App, width: usize) -> Vec<Line> {
    let notice = |notice| {
        let (word, colour, text) = match notice {
            Notice::Pending(text) => ("… pending ", WARNING, text),
            Notice::Done(text) => ("✓ done ", GOOD, text),
            Notice::Refused(text) => ("✗ refused ", BAD, text),
        };
        let lines = hanging(row![strong(word, colour)], text, plain("").style, width);
        lines.into_iter().take(LONGEST_NOTICE)
    };
    let mut lines: Vec<_> = app.notices.current().flat_map(notice).collect();
    if let Some(Dialog::Filter(form)) = &app.dialog {
        let field = dialogs::field(&form.fields[0].1, true, width.saturating_sub(2));
        lines.push(join([row![strong("/", ACCENT)], field], blank(1)));
    } else if lines.is_empty() {
        lines.push(rule(app, width));
    }
    let hints = keys::hints(app).map(|(keys, word, priority)| {
        (priority, row![strong(keys, ACCENT), dim(format!(" {word}"))])
    });
    lines.push(fitting(hints.collect(), blank(2), width));
    lines
}

/// The footer's rule, which shows the selected module's whole path, as the tree cannot.
fn rule(app: &App, width: usize) -> Line {
    let mut line = match app.module().filter(|_| app.shows_tree()) {
        Some(module) => {
            let name = names::in_full(&module.info);
            clip(join([row![tint("──", RULE)], name, Line::default()], blank(1)), width)
        }
        None => Line::default(),
    };
    line.push_span(tint("─".repeat(width.saturating_sub(line.width())), RULE));
    line
}

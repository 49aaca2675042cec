//! The line of tabs, in the longest form that fits.

use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, RULE, WARNING, inverse, plain, strong, tint};
use crate::ui::widgets::lines::{blank, join};
use crate::ui::widgets::{Line, row};

pub fn line(app: &App, width: usize) -> Line {
    let tab = |view: &View, pad: &str, gap: &str, letters: usize| {
        let (key, shown, alarms) =
            (view.key, view.key == app.view.key, (view.alarms)(&app.snapshot));
        let mut name: String =
            view.name.chars().take(if shown { usize::MAX } else { letters }).collect();
        if alarms > 0 {
            name += &format!(" ({alarms})");
        }
        // With no gap, a key that is the name's first letter stands once: `Compile`.
        let name = name.strip_prefix(key).filter(|_| gap.is_empty()).unwrap_or(&name);
        let name = format!("{gap}{name}").trim_end().to_owned();
        match shown {
            true => row![inverse(format!("{pad}{key}{name}{pad}"), ACCENT)],
            false if alarms > 0 => row![strong(format!("{pad}{key}{name}{pad}"), WARNING)],
            false => row![tint(format!("{pad}{key}"), ACCENT), plain(name + pad)],
        }
    };
    let offered: Vec<_> = app.views.iter().filter(|view| app.offers(view)).collect();
    let whole = usize::MAX;
    let in_full = [(" ", " ", whole), ("", " ", whole), ("", "", whole)];
    let cut = [("", " ", 4), ("", "", 4), ("", "", 3), ("", " ", 0)];
    let forms = in_full.into_iter().chain(cut).map(|(pad, gap, letters)| {
        join(offered.iter().map(|&entry| tab(entry, pad, gap, letters)), blank(1))
    });
    let line = forms.reduce(|kept, next| if kept.width() <= width { kept } else { next });
    let mut line = line.unwrap_or_default();
    if width > line.width() + 8 {
        line.push_span(tint(format!(" {}", "─".repeat(width - line.width() - 1)), RULE));
    }
    line
}

//! The line of tabs, in the longest form that fits.

use ratatui::layout::Rect;

use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, RULE, WARNING, inverse, plain, strong, tint};
use crate::ui::widgets::lines::{blank, join};
use crate::ui::widgets::{Line, row};

/// `y` is the screen's row for the line, which starts after a margin of one column.
pub fn line(app: &App, width: usize, y: usize) -> Line {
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
        Vec::from_iter(offered.iter().map(|&entry| tab(entry, pad, gap, letters)))
    });
    let fits = |tabs: &[Line]| tabs.iter().map(|tab| tab.width() + 1).sum::<usize>() <= width + 1;
    let tabs = forms.reduce(|kept, next| if fits(&kept) { kept } else { next }).unwrap_or_default();
    let places = tabs.iter().zip(&offered).scan(1, |x, (tab, view)| {
        let place = Rect::new(*x, y as u16, tab.width() as u16, 1);
        *x = place.right() + 1;
        Some((place, view.key))
    });
    app.tabs.replace(places.collect());
    let mut line = join(tabs, blank(1));
    if width > line.width() + 8 {
        line.push_span(tint(format!(" {}", "─".repeat(width - line.width() - 1)), RULE));
    }
    line
}

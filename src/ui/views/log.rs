//! What the ranks and the job have printed.

use ratatui::buffer::Buffer;

use crate::profile::{LogLine, Snapshot};
use crate::ui::state::{App, Controls, View, filter_by};
use crate::ui::theme::{ACCENT, WARNING, dim, plain, tint};
use crate::ui::widgets::lines::{hanging, heading, join};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::{Line, row};

pub const VIEW: View = View { controls: Controls::Log, ..View::new("Log", '7', draw) };

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let snapshot = app.held_log.as_ref().unwrap_or(&app.snapshot);
    let mut notes = vec![row![dim("times in UTC")]];
    if !app.log_filter.is_empty() {
        notes.push(row![tint(format!("/{}", app.log_filter), WARNING)]);
    }
    if app.held_log.is_some() {
        notes.push(row![tint("held; G follows again", WARNING)]);
    }
    area.stack(screen, vec![heading("Output", join(notes, dim(" · ")), area.width())]);
    let lines = lines(snapshot, &app.log_filter, area.width());
    if lines.is_empty() {
        let filtered = !snapshot.log.is_empty();
        return area.explain(
            screen,
            if filtered { "No line matches." } else { "Nothing has been printed." },
        );
    }
    if app.held_log.is_none() {
        app.scroll.reveal(lines.len()..lines.len(), area.height());
    }
    area.page(screen, lines, &app.scroll);
}

pub fn lines(snapshot: &Snapshot, filter: &str, width: usize) -> Vec<Line> {
    let digits =
        snapshot.log.iter().filter_map(|line| line.rank).max().map(|r| r.to_string().len());
    let entry = |line: &LogLine| {
        let seconds = line.at_ns / 1_000_000_000;
        let time =
            format!("{:02}:{:02}:{:02} ", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let rank = match (line.rank, digits) {
            (Some(rank), Some(digits)) => format!("r{rank:<digits$} "),
            (_, digits) => " ".repeat(digits.map_or(0, |digits| digits + 2)),
        };
        hanging(row![dim(time), tint(rank, ACCENT)], &line.text, plain("").style, width)
    };
    let passes = filter_by(filter.trim_matches('*'));
    let wanted = |line: &&LogLine| passes(&[&line.text]);
    snapshot.log.iter().filter(wanted).flat_map(entry).collect()
}

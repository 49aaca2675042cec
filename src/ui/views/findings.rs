//! What is wrong with the run, with the evidence and what to change.

use ratatui::buffer::Buffer;
use ratatui::style::Color;

use super::source;
use crate::profile::Snapshot;
use crate::protocol::{Finding, Severity, Source};
use crate::ui::figures::module_name;
use crate::ui::state::{App, ListRow, View};
use crate::ui::theme::{ACCENT, BAD, GOOD, WARNING, dim, inverse, plain, strong, tint};
use crate::ui::widgets::lines::{blank, hanging, join, spaced};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::{Line, row};

const LONGEST_LINE: usize = 120;
const FRAMES_SHOWN: usize = 6;

pub const VIEW: View = View {
    rows,
    alarms: |snapshot| snapshot.findings.iter().filter(|it| !it.past).count(),
    ..View::new("Findings", '6', draw)
};

fn rows(snapshot: &Snapshot) -> Vec<ListRow> {
    let row =
        |it: &Finding| ListRow { id: format!("{:?}", it.subject()), module: it.module.clone() };
    snapshot.findings.iter().map(row).collect()
}

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let width = area.width().min(LONGEST_LINE);
    let failure = failure_text(&app.snapshot).into_iter().map(|text| {
        let message = hanging(row![blank(3)], text, plain("").style, width);
        [vec![row![strong(" ✗ the run failed", BAD)]], message].concat()
    });
    let findings = app.snapshot.findings.iter().enumerate();
    let findings = findings.map(|(index, finding)| {
        let selected = index == app.cursor().at();
        let mut lines = entry(finding, selected, width);
        if selected {
            lines.extend(source::stack(&finding.stack, None, width).into_iter().take(FRAMES_SHOWN));
        }
        lines
    });
    let entries: Vec<_> = failure.chain(findings).collect();
    if entries.is_empty() {
        return area
            .explain(screen, "No findings. Stalls, NaNs, stragglers and the like appear here.");
    }
    if !app.snapshot.findings.is_empty() {
        let selected = app.cursor().at() + usize::from(app.snapshot.failure.is_some());
        let start: usize = entries[..selected].iter().map(|entry| entry.len() + 1).sum();
        let end = start + entries[selected].len();
        // Selecting the first finding also shows the failure above it, if both fit.
        let shows_failure = app.cursor().at() == 0 && end <= area.height();
        app.scroll.reveal(if shows_failure { 0 } else { start }..end, area.height());
    }
    area.page(screen, spaced(entries), &app.scroll);
}

/// Why the run failed. A job's last output is left to the log once a finding names the cause, since
/// it is mostly the launcher's report of ranks that only followed.
pub fn failure_text(snapshot: &Snapshot) -> Option<&str> {
    let message = &snapshot.failure.as_ref()?.message;
    let is_cause = |it: &Finding| matches!(&*it.kind, "crash" | "out_of_memory");
    let is_explained =
        snapshot.source != Some(Source::Engine) && snapshot.findings.iter().any(is_cause);
    if is_explained { message.lines().next() } else { Some(message) }
}

/// The finding from which this module's detail was opened, if it was.
pub fn opened(app: &App, path: &str, width: usize) -> Vec<Line> {
    let selected =
        app.snapshot.findings.get(app.cursor().at()).filter(|_| app.view.key == VIEW.key);
    let finding = selected.filter(|finding| finding.module.as_deref() == Some(path));
    finding.map_or(Vec::new(), |finding| entry(finding, true, width.min(LONGEST_LINE)))
}

/// The mark and the colour of a finding. The mark alone tells the three sorts apart.
pub fn badge(finding: &Finding) -> (String, Color) {
    let name = finding.kind.replace('_', " ");
    match finding.severity {
        _ if finding.past => (format!("· {name} (past)"), Color::Reset),
        Severity::Error => (format!("✗ {name}"), BAD),
        Severity::Warning => (format!("! {name}"), WARNING),
    }
}

/// The selected finding also shows its lines of source.
fn entry(finding: &Finding, selected: bool, width: usize) -> Vec<Line> {
    let (name, colour) = badge(finding);
    let name = format!(" {name} ");
    let mut title = vec![if selected { inverse(name, colour) } else { strong(name, colour) }];
    title.extend(finding.module.as_ref().map(|path| plain(module_name(path))));
    title.extend(finding.culprit().map(dim));
    title.extend(finding.short_source().map(|source| tint(source, ACCENT)));
    let mut lines = vec![join(title.into_iter().map(Line::from), blank(1))];
    lines.extend(hanging(row![blank(3)], &finding.message, plain("").style, width));
    let excerpt = finding.excerpt.as_ref().filter(|_| selected);
    lines.extend(excerpt.into_iter().flat_map(|excerpt| source::excerpt(excerpt, width)));
    if let Some(remedy) = &finding.remedy {
        lines.extend(hanging(row![strong("   → ", GOOD)], remedy, plain("").style, width));
    }
    lines
}

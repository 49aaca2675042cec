//! Where each rank's Python is, and which of its lines take the time.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;

use super::source;
use crate::export::stacks::state;
use crate::profile::{Snapshot, StackGroup};
use crate::text::rank_list;
use crate::ui::figures::{figure, percent, ratio};
use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, WARNING, dim, plain, tint};
use crate::ui::widgets::lines::{blank, heading, remark, spaced, tail};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

const LINES_SHOWN: usize = 6;

pub const VIEW: View = View { has_content, ..View::new("Stacks", '9', draw) };

fn has_content(app: &App) -> bool {
    !(app.snapshot.stacks.is_empty() && app.snapshot.hot_lines.is_empty())
}

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let (snapshot, width) = (&*app.snapshot, area.width());
    if !has_content(app) {
        return area.explain(screen, "The stacks of a Python job's ranks appear here.");
    }
    let mut sections: Vec<_> = snapshot.stacks.iter().map(|it| group(it, width)).collect();
    // While the job runs, a stack is one moment of many, and the sampled lines say more.
    let is_stuck = snapshot.findings.iter().any(|finding| finding.is_standstill());
    if !snapshot.hot_lines.is_empty() {
        sections.insert(if is_stuck { sections.len() } else { 0 }, hot_lines(snapshot, width));
    }
    area.page(screen, spaced(sections), &app.scroll);
}

fn group(group: &StackGroup, width: usize) -> Vec<Line> {
    let title = rank_list(group.ranks.iter().copied()).replacen('r', "R", 1);
    let mut lines = vec![heading(&title, Line::default(), width)];
    lines.push(row![blank(1), plain(state(group))]);
    let mut code = group.code.as_deref();
    for worker in &group.workers {
        lines.push(row![tint(format!(" its loader's worker, pid {}", worker.pid), WARNING)]);
        lines.extend(source::stack(&worker.stack, code.take(), width));
    }
    lines.extend((!group.workers.is_empty()).then(|| row![tint(" the rank itself", WARNING)]));
    lines.extend(source::stack(&group.frames, code, width));
    lines.extend(group.unreadable.iter().flat_map(|why| remark(why, width)));
    lines
}

fn hot_lines(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let mut lines = Vec::from_iter(&snapshot.hot_lines);
    lines.sort_by_key(|line| Reverse(line.time_ns));
    lines.truncate(LINES_SHOWN);
    let step_ns = snapshot.rates.step_ns.map(|step| step.mean);
    let share = |row: usize| ratio(lines[row].time_ns, step_ns?);
    let columns = vec![
        Column::text("PHASE", 9..9, |row, _| row![plain(lines[row].phase.name())]),
        Column::number("A STEP", 8, |row| {
            plain(format!("~{}", units::duration(lines[row].time_ns)))
        }),
        Column::number("SHARE", 5, |row| figure(share(row), percent)),
        Column::text("LINE", 16..24, |row, width| {
            row![tint(tail(&lines[row].source.short(), width), ACCENT)]
        }),
        Column::text("MOSTLY IN", 20..width, |row, _| {
            let innermost = &lines[row].innermost;
            let name = format!("{} {}", innermost.function, innermost.short());
            row![dim(if *innermost == lines[row].source { &innermost.function } else { &name })]
        })
        .priority(1),
    ];
    let title =
        heading("Lines", row![dim("estimated from the first rank, without backward")], width);
    [vec![title], Table::new(columns, width).lines(0..lines.len())].concat()
}

//! The module tree with its work and time, over a row of panels where the screen is large.

use ratatui::buffer::Buffer;

use super::{log, metrics, names, operations, phases};
use crate::export::marks::Marks;
use crate::protocol::{Passes, Phase};
use crate::ui::digest::Figures;
use crate::ui::figures::{OfPasses, Unit, achieved, figure, module_name, percent, ratio, real};
use crate::ui::state::{App, Controls, Sort, View};
use crate::ui::theme::{BAD, dim, phase_colour, plain, strong};
use crate::ui::widgets::bars::split_bar;
use crate::ui::widgets::lines::{blank, heading, join, right, tail};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{GUTTER, Line, WIDE, row};
use crate::units;

const PANEL_HEIGHT: usize = 12;
const PHASES_WIDTH: usize = 39;

/// How many modules a body of this size lists.
pub fn rows_in(width: usize, height: usize) -> usize {
    height.saturating_sub(2 + panel_height(width, height))
}

fn panel_height(width: usize, height: usize) -> usize {
    if width >= WIDE && height >= 32 { PANEL_HEIGHT } else { 0 }
}

pub const VIEW: View = View { controls: Controls::Modules, ..View::new("Modules", '1', draw) };

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    if let Some(reason) = names::absence(app) {
        // Until there is a model, the log is the only sign of what the job is doing.
        if app.snapshot.modules.is_empty() {
            let (log, room) = (log::lines(&app.snapshot, "", area.width()), area.height() / 2);
            let hidden = log.len().saturating_sub(room);
            area.cut_bottom(log.len() - hidden).paint(screen, log.into_iter().skip(hidden));
        }
        return area.explain(screen, &reason);
    }
    let below = area.cut_bottom(panel_height(area.width(), area.height()));
    let table = Table::new(columns(app, area.width()), area.width());
    area.stack(screen, vec![table.groups(names::caption(app))]);
    table.paint(screen, area, app.outline.rows.len(), &app.outline.cursor);
    if below.height() > 0 {
        panels(app, screen, below);
    }
}

fn columns(app: &App, width: usize) -> Vec<Column<'_>> {
    let (outline, most) = (&app.outline, &app.digest.sheet(app.outline.own).most);
    let module = move |row: usize| &app.snapshot.modules[outline.rows[row]];
    let figures = move |row: usize| outline.figures(outline.rows[row]);
    let by = |sort| outline.sort == sort;
    // The column that the rows are sorted by is the last to be dropped.
    let claim = |sort, priority| if by(sort) { 9 } else { priority };
    let mut columns = vec![
        names::name_column(app, if outline.is_flat() { 48 } else { 32 }),
        Column::text("TYPE", 14..20, move |row, _| row![dim(&module(row).info.type_name)])
            .priority(1),
        Column::number("PARAMS", 6, move |row| figure(Some(figures(row).params), units::count))
            .priority(claim(Sort::Params, 5))
            .sorted(by(Sort::Params)),
    ];
    type Group = fn(Figures) -> Option<Passes>;
    type Mark = fn(Marks, String) -> String;
    let groups: [(Group, Mark, _, _, _); 2] = [
        (|it| it.flops, Marks::work, Unit::of_work(most.flops as f64), Sort::Flops, 6),
        (|it| it.time_ns, Marks::time, Unit::of_time(most.pass_ns as f64), Sort::Time, 7),
    ];
    for (group, mark, unit, sort, priority) in groups {
        // Only times take five digits, which leave no room for a mark.
        let has_five_digits = unit.number(most.pass_ns as f64).len() > 4 && sort == Sort::Time;
        let cells = 5 + usize::from(has_five_digits && most.marks.estimated);
        let passes: [(_, OfPasses); 3] =
            [("fwd", |p| p.forward), ("bwd", |p| p.backward), ("redo", |p| p.recompute)];
        for (title, pass) in passes.into_iter().take(2 + usize::from(most.recompute)) {
            let cell = move |row| {
                let show = |passes| mark(figures(row).marks, unit.number(pass(&passes) as f64));
                figure(group(figures(row)), show)
            };
            let column = Column::number(title, cells, cell).group(unit.name).sorted(by(sort));
            columns.push(column.priority(claim(sort, priority)));
        }
    }
    let unit = Unit::of_work(app.digest.highest_rate);
    let rate = move |row| {
        let Figures { flops, time_ns, marks, .. } = figures(row);
        figure(achieved(flops, time_ns), |rate| marks.rate(unit.number(rate)))
    };
    let rate = Column::number(&format!("{}/s", unit.name), 7, rate).sorted(by(Sort::Rate));
    columns.push(rate.priority(claim(Sort::Rate, 3)));
    if let Some(title) = names::baseline_title(app) {
        let change = move |row: usize| outline.change(outline.rows[row]);
        let flops = Column::number("FLOP", 6, move |row| names::flops_shift(change(row)));
        let time = Column::number("time", 6, move |row| names::time_shift(change(row)));
        columns.extend([flops, time.sorted(by(Sort::Change))].map(|c| c.group(&title).priority(9)));
    }
    if app.digest.has_memory() {
        let held = move |row| figure(figures(row).activations, units::bytes);
        columns.push(Column::number("HELD", 8, held).priority(2).sorted(by(Sort::Activations)));
    }
    if app.digest.has_numerics {
        let largest = move |row| match module(row).numerics.as_deref() {
            Some(n) if n.output.iter().chain(&n.gradient).any(|d| d.non_finite > 0) => {
                strong("NaN/Inf", BAD)
            }
            numerics => figure(numerics.and_then(|n| Some(n.output.as_ref()?.max_abs.0)), real),
        };
        columns.push(Column::number("MAX OUT", 8, largest).priority(4));
    }
    columns.push(share_column(app, most.total_ns, width).priority(8));
    columns.push(names::hooks_column(app).priority(8));
    columns
}

fn share_column(app: &App, longest_ns: u64, width: usize) -> Column<'_> {
    let step = phases::step_on_all_ranks(&app.snapshot);
    let title = if width >= WIDE { "SHARE OF STEP" } else { "OF STEP" };
    Column::text(title, 10..width / 4, move |row, width| {
        let Figures { time_ns: time, marks, .. } = app.outline.figures(app.outline.rows[row]);
        let share = time.zip(step).and_then(|(time, step)| ratio(time.total(), step));
        let length = |part: u64| ratio(part, longest_ns).unwrap_or_default();
        let colours = [Phase::Forward, Phase::Backward].map(phase_colour);
        let bar = time.map_or(Line::default(), |time| {
            split_bar(length(time.forward), length(time.total()), width - 6, colours)
        });
        join([right(row![figure(share, |it| marks.time(percent(it)))], 5), bar], blank(1))
    })
}

fn panels(app: &App, screen: &mut Buffer, mut area: Area) {
    area.cut_top(1);
    let width = (area.width() - 2 * GUTTER - PHASES_WIDTH) * 9 / 20;
    area.cut_left(width).paint(screen, metrics::lead(&app.snapshot, width, area.height()));
    area.cut_left(GUTTER);
    area.cut_left(PHASES_WIDTH).paint(screen, phases::lines(&app.snapshot, PHASES_WIDTH));
    area.cut_left(GUTTER);
    if let Some(module) = app.outline.selected() {
        let name = module_name(&app.snapshot.modules[module].info.path);
        let whose = row![plain(tail(name, area.width().saturating_sub(35).max(12)))];
        let title = heading("Operations", operations::scope(whose), area.width());
        area.stack(screen, vec![title]);
        area.paint(screen, operations::lines(app, module, area.width(), area.height()));
    }
}

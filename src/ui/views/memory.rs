//! What each rank holds, and what each module adds.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;
use ratatui::style::Color;

use super::{memory_levels, names};
use crate::profile::{RankRow, Snapshot};
use crate::protocol::{Bytes, MemoryReading, Moment};
use crate::ui::figures::{DASH, coordinate, figure, module_name, ratio};
use crate::ui::state::{App, Controls, Sort, View};
use crate::ui::theme::{RULE, WARNING, dim, plain, tint};
use crate::ui::widgets::bars::{bar, stacked};
use crate::ui::widgets::lines::{blank, heading, join, tail};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

/// From this width on, each rank has a bar beside its figures.
const PICTURED: usize = 100;
const LOWEST_CHART: usize = 5;

type Part = (&'static str, &'static str, Color, fn(&Bytes) -> Option<u64>);

const PARTS: [Part; 4] = [
    ("params", "█", Color::Cyan, |bytes| bytes.params),
    ("grads", "▓", Color::Blue, |bytes| bytes.grads),
    ("optim", "▒", Color::Green, |bytes| bytes.optimizer),
    ("activ", "░", WARNING, |bytes| bytes.activations),
];

type Level = (&'static str, fn(&MemoryReading) -> Option<u64>);

const LEVELS: [Level; 3] = [
    ("RESIDENT", |it| it.resident),
    ("GPU PEAK", |it| Some(it.allocator?.peak)),
    ("RESERVED", |it| Some(it.allocator?.reserved)),
];

pub const VIEW: View =
    View { has_content, controls: Controls::Memory, ..View::new("Memory", '4', draw) };

fn has_content(app: &App) -> bool {
    app.attaches("memory")
        || app.snapshot.ranks.iter().any(|rank| rank.bytes != Bytes::default())
        || app.digest.has_memory()
}

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let width = area.width();
    if !app.snapshot.ranks.is_empty() {
        area.stack(screen, ranks(&app.snapshot, width, (area.height() / 4).max(1)));
        area.cut_top(usize::from(area.height() > 16));
    }
    // The module table has little to show until a `memory` hook is attached.
    let height = area.height() / if app.digest.has_memory() { 3 } else { 2 };
    if height >= LOWEST_CHART {
        area.stack(screen, memory_levels::charts(&app.snapshot, width, height.min(12)));
    }
    if let Some(reason) = names::absence(app) {
        return area.explain(screen, &reason);
    }
    let note = match app.digest.has_memory() {
        true => join([names::caption(app), row![dim("one micro-batch")]], dim(" · ")),
        false if app.attaches("memory") => {
            row![tint("m measures the selected one and all below", WARNING)]
        }
        false => row![dim("no memory hook was attached")],
    };
    area.stack(screen, vec![heading("Modules", note, width)]);
    Table::new(columns(app), width).paint(
        screen,
        area,
        app.outline.rows.len(),
        &app.outline.cursor,
    );
}

fn ranks(snapshot: &Snapshot, width: usize, room: usize) -> Vec<Line> {
    let mut ranks: Vec<_> = snapshot.ranks.iter().collect();
    let legend =
        PARTS.map(|(name, glyph, colour, _)| row![tint(glyph, colour), dim(format!(" {name}"))]);
    let pictured = width >= PICTURED;
    let mut note = if pictured { join(legend, blank(2)) } else { row![dim("bytes held")] };
    if ranks.len() > room {
        ranks.sort_by_key(|rank| {
            let memory = rank.memory.unwrap_or_default();
            Reverse((rank.bytes.peak, memory.allocator.map(|it| it.peak), memory.resident))
        });
        ranks.truncate(room);
        note.push_span(dim(format!("  highest {room} of {}", snapshot.ranks.len())));
    }
    let ranks = &ranks;
    let highest = ranks.iter().map(|rank| held(rank).max(rank.bytes.peak.unwrap_or(0))).max();
    let mut columns = vec![
        Column::number("RANK", 4, |row| plain(ranks[row].rank.to_string())),
        Column::number("STAGE", 5, |row| {
            coordinate(snapshot, snapshot.run.stages, ranks[row].coords.pipeline)
        })
        .priority(1),
    ];
    for (title, level) in LEVELS {
        let level = move |row: usize| level(&ranks[row].memory?);
        let cell = move |row: usize| figure(level(row), units::bytes);
        let is_known = (0..ranks.len()).any(|row| level(row).is_some());
        columns.extend(is_known.then(|| Column::number(title, 8, cell).priority(5)));
    }
    for (name, _, _, part) in PARTS {
        let cell = move |row: usize| figure(part(&ranks[row].bytes), units::bytes);
        columns.push(Column::number(&name.to_uppercase(), 8, cell).priority(4));
    }
    columns.push(Column::number("PEAK", 8, |row| figure(ranks[row].bytes.peak, units::bytes)));
    let bar = |row: usize, width| picture(ranks[row], highest.unwrap_or(0), width);
    columns.extend(pictured.then(|| Column::text("", 10..width / 4, bar)));
    let place = |row: usize, width| moment(ranks[row].peak_at.as_ref(), width);
    columns.push(Column::text("PEAK FELL IN", 26..60, place).priority(3));
    [vec![heading("Ranks", note, width)], Table::new(columns, width).lines(0..ranks.len())].concat()
}

fn held(rank: &RankRow) -> u64 {
    PARTS.iter().filter_map(|part| part.3(&rank.bytes)).fold(0, u64::saturating_add)
}

/// A rank's memory bar: its parts end to end, then a thin line up to the peak.
fn picture(rank: &RankRow, scale: u64, width: usize) -> Line {
    let share = |bytes: Option<u64>| bytes.and_then(|bytes| ratio(bytes, scale)).unwrap_or(0.0);
    let parts = PARTS.map(|(_, glyph, colour, part)| (share(part(&rank.bytes)), glyph, colour));
    let rest = share(rank.bytes.peak.map(|peak| peak.saturating_sub(held(rank))));
    stacked(parts.into_iter().chain([(rest, "─", RULE)]), width)
}

fn moment(moment: Option<&Moment>, width: usize) -> Line {
    let Some(Moment { phase, micro_batch, module }) = moment else {
        return row![dim(DASH)];
    };
    let when =
        micro_batch.map_or(phase.name().into(), |number| format!("{} {number}", phase.name()));
    let place =
        module.as_ref().map(|path| tail(module_name(path), width.saturating_sub(when.len() + 1)));
    row![plain(when), blank(1), dim(place.unwrap_or_default())]
}

fn columns(app: &App) -> Vec<Column<'_>> {
    let outline = &app.outline;
    let figures = move |row: usize| outline.figures(outline.rows[row]);
    let most = app.digest.sheet(outline.own).most.activations.unwrap_or_default();
    let by = |sort| outline.sort == sort;
    let mut columns = vec![
        names::name_column(app, if outline.is_flat() { 48 } else { 32 }),
        Column::number("PARAMS", 6, move |row| figure(Some(figures(row).params), units::count))
            .priority(2)
            .sorted(by(Sort::Params)),
        Column::number("TRANSIENT", 8, move |row| figure(figures(row).peak, units::bytes))
            .priority(4)
            .sorted(by(Sort::Peak)),
        Column::number("HELD", 8, move |row| figure(figures(row).activations, units::bytes))
            .sorted(by(Sort::Activations)),
        Column::text("FOR BACKWARD", 12..60, move |row, width| {
            let share = figures(row).activations.and_then(|held| ratio(held, most));
            row![bar(share.unwrap_or_default(), width, WARNING)]
        })
        .priority(1),
    ];
    if let Some(title) = names::baseline_title(app) {
        let change = move |row: usize| outline.change(outline.rows[row])?.activations;
        columns.push(Column::number(&title, 6, move |row| names::shift(change(row))).priority(5));
    }
    columns.push(names::hooks_column(app).priority(3));
    columns
}

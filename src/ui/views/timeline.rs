//! One step as a lane for each rank, over its phases and its traffic.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;

use super::{phases, traffic};
use crate::profile::{Lane, RankRow, Snapshot};
use crate::protocol::Phase;
use crate::ui::figures::{coordinate, figure, percent, ratio};
use crate::ui::state::{App, Controls, View};
use crate::ui::theme::{RULE, WARNING, bold, dim, plain, tint};
use crate::ui::widgets::lines::{blank, heading, join, labelled, left, right};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{GUTTER, Line, Span, row};
use crate::units;

/// The height of the phases' heading, titles and rows.
const LOWER_HEIGHT: usize = 11;
const BUSY_WIDTH: usize = 5;
const COLLECTIVES_WIDTH: usize = 48;

pub const VIEW: View =
    View { has_content, controls: Controls::Timeline, ..View::new("Timeline", '3', draw) };

fn has_content(app: &App) -> bool {
    !app.snapshot.phases.is_empty() || app.snapshot.ranks.iter().any(|it| it.timeline.is_some())
}

fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let snapshot = &*app.snapshot;
    if snapshot.ranks.iter().any(|rank| rank.timeline.is_some()) {
        let room = area.height().saturating_sub(LOWER_HEIGHT + 2).max(4);
        let thickness = (room / 2 / snapshot.ranks.len()).clamp(1, 3);
        let rows = (snapshot.ranks.len() * thickness).min(room);
        lanes(app, screen, area.cut_top(rows + 2), thickness);
        area.cut_top(usize::from(area.height() > LOWER_HEIGHT));
    } else if snapshot.phases.is_empty() {
        return area.explain(screen, "The timeline appears once a step has been measured.");
    }
    let by_rank = snapshot.ranks.len() > 1 && area.height() >= LOWER_HEIGHT + 5;
    if by_rank {
        let rows = snapshot.ranks.len().min(area.height() - LOWER_HEIGHT - 3);
        area.stack(screen, ranks(snapshot, area.width(), rows));
        area.cut_top(1);
    }
    let both = area.width().saturating_sub(GUTTER);
    let least = if snapshot.collectives.is_empty() { 0 } else { COLLECTIVES_WIDTH };
    let moved = traffic::lines(app, (both / 2).max(least), area.height());
    if !moved.is_empty() && both >= 70 {
        let width = (both / 2).min(both - least);
        area.cut_left(width).paint(screen, phases::lines(snapshot, width));
        area.cut_left(GUTTER);
        area.paint(screen, moved);
    } else {
        area.paint(screen, phases::lines(snapshot, area.width()));
    }
}

fn lanes(app: &App, screen: &mut Buffer, mut area: Area, thickness: usize) {
    let Snapshot { ranks, rates, .. } = &*app.snapshot;
    let all = || ranks.iter().filter_map(|rank| rank.timeline.as_ref());
    let step = all().next().map_or(0, |lane| lane.step);
    let first_ns = all().filter(|lane| lane.step == step).map(|lane| lane.start_ns).min();
    // A lane of another step cannot be lined up with the rest, so it starts at the left edge.
    let offset = |lane: &Lane| match lane.step == step {
        true => (lane.start_ns - first_ns.unwrap_or_default()) as f64,
        false => 0.0,
    };
    let whole = all().map(|lane| offset(lane) + lane.time_ns as f64).fold(1.0, f64::max);
    let (from, length) = (app.zoom.start * whole, app.zoom.length * whole);

    let mut notes = Vec::new();
    notes.extend(rates.bubble.map(|bubble| labelled("bubble", bold(percent(bubble)))));
    notes.extend(rates.ideal_bubble.map(|ideal| labelled("ideal", plain(percent(ideal)))));
    if app.zoom.length < 1.0 {
        notes.push(row![tint(format!("zoom {:.0}×", 1.0 / app.zoom.length), WARNING)]);
    }
    area.stack(screen, vec![heading(&format!("Step {step}"), join(notes, blank(2)), area.width())]);

    let staged = ranks.iter().any(|rank| rank.coords.pipeline > 0);
    let name = |rank: &RankRow| {
        let stage = if staged { format!(" stage {}", rank.coords.pipeline) } else { String::new() };
        row![plain(format!("rank {}", rank.rank)), dim(stage)]
    };
    let name_width = ranks.last().map_or(0, |rank| name(rank).width() + 1);
    let cells = area.width().saturating_sub(name_width + BUSY_WIDTH);
    let axis = row![blank(name_width), axis(from, length, cells), dim(" busy")];
    area.cut_bottom(1).paint(screen, [axis]);
    let top = app.scroll.window(ranks.len(), area.height() / thickness);
    let lines = ranks[top..].iter().flat_map(|rank| {
        let lane = rank.timeline.as_ref();
        let runs = lane.map(|lane| runs(lane, from - offset(lane), length, cells));
        // The last of several lines is the gap between lanes.
        (0..thickness).map(move |line| {
            let blocks = runs.iter().flatten().map(|&(what, width)| match what {
                Some((phase, micro_batch)) => phases::block(phase, micro_batch, width, line == 0),
                None => blank(width),
            });
            let blocks = left(blocks.collect(), cells);
            let busy = right(row![figure(busy(rank), percent)], BUSY_WIDTH);
            match line {
                0 => join([left(name(rank), name_width), blocks, busy], blank(0)),
                1 if thickness > 2 => join([row![blank(name_width)], blocks], blank(0)),
                _ => Line::default(),
            }
        })
    });
    area.paint(screen, lines);
    area.scrollbar(screen, top * thickness, ranks.len() * thickness);
}

type Activity = Option<(Phase, Option<u32>)>;

/// Gives each cell to the activity that fills most of it, and joins equal neighbours.
fn runs(lane: &Lane, from_ns: f64, length_ns: f64, cells: usize) -> Vec<(Activity, usize)> {
    let mut shares: Vec<Vec<(Activity, f64)>> = vec![Vec::new(); cells];
    let place =
        |ns: u64| ((ns as f64 - from_ns) / length_ns * cells as f64).clamp(0.0, cells as f64);
    for span in &lane.spans {
        let (start, end) =
            (place(span.start_ns), place(span.start_ns.saturating_add(span.time_ns)));
        let computes = matches!(span.phase, Phase::Forward | Phase::Backward | Phase::Recompute);
        let what = Some((span.phase, span.micro_batch.filter(|_| computes)));
        for (cell, held) in
            shares.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize)
        {
            let part = end.min(cell as f64 + 1.0) - start.max(cell as f64);
            match held.iter_mut().find(|(other, _)| *other == what) {
                Some((_, share)) => *share += part,
                None => held.push((what, part)),
            }
        }
    }
    let largest =
        |held: Vec<(Activity, f64)>| held.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0;
    let mut cells: Vec<_> = shares.into_iter().map(largest).collect();
    // Time within the step that no span claims counts as "other" in the phases too.
    for cell in &mut cells[place(0).round() as usize..place(lane.time_ns).round() as usize] {
        cell.get_or_insert((Phase::Other, None));
    }
    cells.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())).collect()
}

/// The share of the step in which the rank waited for no other, if its waits are measured at all.
fn busy(rank: &RankRow) -> Option<f64> {
    let waits = |phase: Phase| phase == Phase::Idle || phase.is_collective();
    let lane = rank.timeline.as_ref().filter(|_| rank.phases.keys().copied().any(waits))?;
    let waited = lane.spans.iter().filter(|span| waits(span.phase)).map(|span| span.time_ns);
    ratio(lane.time_ns.saturating_sub(waited.fold(0, u64::saturating_add)), lane.time_ns)
}

fn axis(from_ns: f64, length_ns: f64, cells: usize) -> Span {
    let least = length_ns * 10.0 / cells.max(1) as f64;
    let decade = 10f64.powf(least.log10().floor());
    let interval = [1.0, 2.0, 5.0].map(|m| m * decade).into_iter().find(|&step| step >= least);
    let interval = interval.unwrap_or(10.0 * decade);
    let mut text = String::new();
    for tick in ((from_ns / interval).ceil() as u64..).take(cells).map(|n| n as f64 * interval) {
        let at = ((tick - from_ns) / length_ns * cells as f64) as usize;
        let label = if tick == 0.0 {
            "└0".into()
        } else {
            format!("└{}", units::duration(tick as u64))
        };
        if at + label.chars().count() > cells {
            break;
        }
        text = format!("{text:at$}{label}");
    }
    tint(format!("{text:cells$}"), RULE)
}

/// Each rank's mean time in each phase; of many ranks, those that compute longest.
fn ranks(snapshot: &Snapshot, width: usize, rows: usize) -> Vec<Line> {
    let computing = |rank: &RankRow| {
        let spent = [Phase::Forward, Phase::Backward].map(|phase| rank.phases.get(&phase));
        spent.into_iter().flatten().fold(0u64, |sum, &time| sum.saturating_add(time))
    };
    let mut ranks: Vec<_> = snapshot.ranks.iter().collect();
    let mut note = "mean time per step".to_owned();
    if rows < ranks.len() {
        ranks.sort_by_cached_key(|rank| Reverse(computing(rank)));
        note += &format!(", for the {rows} of {} that compute longest", ranks.len());
    }
    let ranks = &ranks;
    let mut columns = vec![
        Column::number("RANK", 4, |row| plain(ranks[row].rank.to_string())),
        Column::number("STAGE", 5, |row| {
            coordinate(snapshot, snapshot.run.stages, ranks[row].coords.pipeline)
        })
        .priority(2),
    ];
    for (&phase, _) in snapshot.phases.iter().filter(|(_, time)| time.mean > 0) {
        let time =
            move |row: usize| figure(ranks[row].phases.get(&phase).copied(), units::duration);
        let minor = matches!(phase, Phase::Data | Phase::Other);
        columns.push(Column::number(&phase.name().to_uppercase(), 7, time).priority(if minor {
            1
        } else {
            3
        }));
    }
    let table = Table::new(columns, width).lines(0..rows);
    [vec![heading("Ranks", row![dim(note)], width)], table].concat()
}

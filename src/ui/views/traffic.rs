//! What ranks send each other: by collective and group, and by module.

use std::cmp::Reverse;

use crate::protocol::{CollectiveTraffic, Phase};
use crate::ui::figures::{module_name, ratio};
use crate::ui::state::App;
use crate::ui::theme::{dim, phase_colour, plain};
use crate::ui::widgets::bars::meter;
use crate::ui::widgets::lines::{section, tail};
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

/// A heading, the titles, one row, and the count of the others.
const LOWEST_TABLE: usize = 4;

/// The collectives, and the modules if there is room for both.
pub fn lines(app: &App, width: usize, height: usize) -> Vec<Line> {
    let mut lines = collectives(&app.snapshot.collectives, width, height);
    if lines.is_empty() || height >= lines.len() + LOWEST_TABLE {
        lines.extend(modules(app, width, height - lines.len()));
    }
    lines
}

fn collectives(all: &[CollectiveTraffic], width: usize, height: usize) -> Vec<Line> {
    if all.is_empty() {
        return Vec::new();
    }
    let columns = vec![
        Column::text("OPERATION", 14..24, |row, _| row![plain(&all[row].operation)]),
        Column::text("GROUP", 10..24, |row, width| {
            let size = format!(" ×{}", all[row].ranks);
            row![
                plain(tail(&all[row].group, width.saturating_sub(size.chars().count()))),
                dim(size)
            ]
        }),
        Column::number("CALLS", 5, |row| plain(units::count(all[row].calls))).priority(2),
        Column::number("BYTES", 8, |row| plain(units::bytes(all[row].bytes))),
        Column::number("WAIT", 7, |row| plain(units::duration(all[row].wait_ns))),
    ];
    let lines = Table::new(columns, width).first_lines(all.len(), height.saturating_sub(1));
    section("Collectives", row![dim("per step, mean of ranks")], width, lines)
}

fn modules(app: &App, width: usize, height: usize) -> Vec<Line> {
    let own = app.digest.sheet(true).modules.iter().zip(&app.snapshot.modules);
    let mut moved: Vec<_> = own
        .filter_map(|(own, module)| Some((own.traffic?, &module.info.path)))
        .filter(|(traffic, _)| traffic.bytes > 0 || traffic.blocked_ns > 0)
        .collect();
    if moved.is_empty() {
        return Vec::new();
    }
    moved.sort_by_key(|(traffic, _)| Reverse(traffic.blocked_ns));
    let columns = vec![
        Column::text("MODULE", 18..32, |row, width| {
            row![plain(tail(module_name(moved[row].1), width))]
        }),
        Column::number("MOVED", 8, |row| plain(units::bytes(moved[row].0.bytes))),
        Column::number("BLOCKED", 7, |row| plain(units::duration(moved[row].0.blocked_ns))),
        Column::text("", 16..width, |row, width| {
            let share = ratio(moved[row].0.blocked_ns, moved[0].0.blocked_ns);
            meter(share.unwrap_or_default(), width, phase_colour(Phase::Gather))
        })
        .priority(1),
    ];
    let lines = Table::new(columns, width).first_lines(moved.len(), height.saturating_sub(1));
    section("Traffic", row![dim("per step, all ranks")], width, lines)
}

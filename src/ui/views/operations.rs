//! The operations inside a module.

use crate::protocol::{Pass, Phase};
use crate::ui::figures::{figure, ratio};
use crate::ui::state::App;
use crate::ui::theme::{WARNING, dim, phase_colour, plain, tint};
use crate::ui::widgets::bars::meter;
use crate::ui::widgets::lines::{join, remark};
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

/// Operations are timed now and then, so they need not add up to the means shown beside them.
pub fn scope(whose: Line) -> Line {
    join([whose, row![dim("in one earlier step")]], dim(" · "))
}

/// The operations in at most `height` lines, uncounted ones first, as no total has them.
pub fn lines(app: &App, index: usize, width: usize, height: usize) -> Vec<Line> {
    let ops = app.digest.operations(index, app.outline.own);
    if ops.is_empty() {
        return remark("None reported.", width);
    }
    let longest = ops.iter().filter_map(|op| op.time_ns).max().unwrap_or_default();
    let pass = |row: usize| match ops[row].pass {
        Pass::Forward => ("fwd", phase_colour(Phase::Forward)),
        Pass::Backward => ("bwd", phase_colour(Phase::Backward)),
        Pass::Recompute => ("redo", phase_colour(Phase::Recompute)),
    };
    let columns = vec![
        Column::text("OPERATION", 20..44, |row, _| {
            row![plain(ops[row].name.trim_start_matches("aten::"))]
        }),
        Column::text("PASS", 4..4, |row, _| row![tint(pass(row).0, pass(row).1)]),
        Column::number("CALLS", 5, |row| plain(units::count(ops[row].calls))).priority(3),
        Column::number("WORK", 10, |row| match ops[row].flops {
            None => tint("uncounted", WARNING),
            flops => figure(flops, |flops| units::flop(flops as f64)),
        }),
        Column::number("TIME", 7, |row| figure(ops[row].time_ns, units::duration)).priority(4),
        Column::text("", 8..8, |row, width| {
            let share = ops[row].time_ns.and_then(|time| ratio(time, longest));
            share.map_or(row![], |share| meter(share, width, pass(row).1))
        })
        .priority(1),
    ];
    Table::new(columns, width).first_lines(ops.len(), height)
}

//! The numerics part of a module's detail.

use crate::protocol::{Distribution, Numerics};
use crate::ui::figures::{figure, percent, ratio, real};
use crate::ui::theme::{ACCENT, BAD, dim, plain, strong};
use crate::ui::widgets::bars::histogram;
use crate::ui::widgets::lines::{blank, flow, join, labelled, left};
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, row};
use crate::units;

/// The histogram's axis, under the bins from 2^-24, 2^-16, 2^-8 and 1, at two cells a bin.
const SCALE: &str = "└6e-8   └2e-5   └4e-3   └1  └16";

pub fn lines(numerics: &Numerics, width: usize) -> Vec<Line> {
    let sides = [("output", &numerics.output), ("gradient", &numerics.gradient)];
    let sides: Vec<_> =
        sides.iter().filter_map(|(name, side)| Some((*name, side.as_ref()?))).collect();
    let sides = &sides;
    // With no finite value there is no mean, whatever the field holds.
    let number = |title, value: fn(&Distribution) -> f64| {
        Column::number(title, 9, move |row| {
            let side = Some(sides[row].1).filter(|side| side.count > side.non_finite);
            figure(side.map(value), real)
        })
    };
    let columns = vec![
        Column::text("", 8..8, |row, _| row![plain(sides[row].0)]),
        number("MEAN", |side| side.mean.0).priority(2),
        number("SPREAD", |side| side.std.0).priority(3),
        number("LARGEST", |side| side.max_abs.0),
        Column::number("ZEROS", 5, |row| {
            figure(ratio(sides[row].1.zeros, sides[row].1.count), percent)
        })
        .priority(2),
        Column::number("NON-FINITE", 6, |row| match sides[row].1.non_finite {
            0 => dim("0"),
            count => strong(units::count(count), BAD),
        }),
    ];
    let mut lines = Vec::new();
    if !sides.is_empty() {
        lines = Table::new(columns, width).lines(0..sides.len());
        for (name, side) in sides {
            let picture = histogram(&side.histogram, ACCENT);
            lines.push(join([left(row![dim(format!("|{name}|"))], 10), picture], blank(2)));
        }
        lines.push(row![blank(12), dim(SCALE)]);
    }
    let weight = numerics.weight_norm.map(|norm| norm.0);
    let update = numerics.update_norm.zip(weight.filter(|&norm| norm != 0.0));
    let norms = [
        ("gradient norm", numerics.grad_norm.map(|norm| norm.0)),
        ("weight norm", weight),
        ("update/weight", update.map(|(update, weight)| update.0 / weight)),
    ];
    let norms = norms
        .into_iter()
        .filter_map(|(name, norm)| Some(labelled(name, figure(Some(norm?), real))));
    lines.extend(flow(norms, 3, width));
    lines
}

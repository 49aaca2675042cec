//! Where a step's time goes, by phase.

use ratatui::style::Color;

use crate::profile::Snapshot;
use crate::protocol::Phase;
use crate::ui::figures::{figure, percent, ratio};
use crate::ui::theme::{dim, inverse, phase_colour, plain};
use crate::ui::widgets::bars::meter;
use crate::ui::widgets::lines::{blank, join, remark, section};
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{Line, Span, row};
use crate::units;

pub fn total(snapshot: &Snapshot) -> Option<u64> {
    snapshot.phases.values().map(|phase| phase.mean).reduce(u64::saturating_add)
}

/// How the timeline draws a phase, this wide and with its micro-batch if that fits.
pub fn block(phase: Phase, micro_batch: Option<u32>, width: usize, labelled: bool) -> Span {
    let letter = match phase {
        Phase::Idle => return dim("·".repeat(width)),
        Phase::Other => return dim("░".repeat(width)),
        Phase::Data => "d",
        Phase::Forward => "F",
        Phase::Backward => "B",
        Phase::Recompute => "R",
        Phase::Optimizer => "O",
        Phase::Gather => "g",
        Phase::Reduce => "r",
        Phase::AllToAll => "a",
        Phase::Evaluation => "E",
        Phase::Checkpoint => "S",
        Phase::Compile => "C",
    };
    let full = micro_batch.map_or(phase.name().into(), |number| format!("{letter}{number}"));
    let label = if full.len() <= width { &full } else { letter };
    // Two shades set neighbouring micro-batches apart.
    let colour = match (phase, micro_batch.map(|number| number % 2)) {
        (Phase::Forward, Some(1)) => Color::LightCyan,
        (Phase::Backward, Some(1)) => Color::LightBlue,
        _ => phase_colour(phase),
    };
    inverse(format!("{:width$}", if labelled { label } else { "" }), colour)
}

/// The table of phases, which is also the timeline's legend.
pub fn lines(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let Some(step) = total(snapshot) else {
        return section("Step", row![], width, remark("Its phases have not been measured.", width));
    };
    let phases: Vec<_> = snapshot.phases.iter().filter(|(_, time)| time.mean > 0).collect();
    let share = |row: usize| ratio(phases[row].1.mean, step);
    let columns = vec![
        Column::text("PHASE", 12..12, |row, _| {
            row![block(*phases[row].0, None, 1, true), blank(1), plain(phases[row].0.name())]
        }),
        Column::number("TIME", 7, |row| plain(units::duration(phases[row].1.mean))),
        Column::number("±", 7, |row| dim(units::duration(phases[row].1.spread))).priority(1),
        Column::number("SHARE", 5, |row| figure(share(row), percent)),
        Column::text("", 10..width, |row, width| {
            meter(share(row).unwrap_or_default(), width, phase_colour(*phases[row].0))
        })
        .priority(2),
    ];
    let mean = if snapshot.ranks.len() > 1 { "mean of ranks" } else { "mean" };
    let note = join([row![plain(units::duration(step))], row![dim(mean)]], blank(1));
    section("Step", note, width, Table::new(columns, width).lines(0..phases.len()))
}

/// The time of one step, summed over ranks as the time of a module is.
pub fn step_on_all_ranks(snapshot: &Snapshot) -> Option<u64> {
    let step = total(snapshot).or(snapshot.rates.step_ns.map(|step| step.mean))?;
    // Modules are timed in sampled steps, which may be slower than the mean of all steps.
    let model = snapshot.modules.first().and_then(|root| root.time_ns).unwrap_or_default();
    Some(step.saturating_mul(snapshot.ranks.len().max(1) as u64).max(model.total()))
}

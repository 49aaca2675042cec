//! Everything known about one module.

use ratatui::buffer::Buffer;

use super::header::peak_origin;
use super::phases::step_on_all_ranks;
use super::{experts, findings, kernels, names, numerics, operations};
use crate::export::marks::Marks;
use crate::profile::ModuleRow;
use crate::protocol::Passes;
use crate::ui::digest::Figures;
use crate::ui::figures::{OfPasses, achieved, counted, figure, flop_rate, percent, ratio};
use crate::ui::state::App;
use crate::ui::theme::{ACCENT, GOOD, WARNING, dim, owner, plain, tint};
use crate::ui::widgets::bars::{meter, sparkline};
use crate::ui::widgets::chart::{Chart, Point};
use crate::ui::widgets::lines::{
    beside, blank, clip, flow, hanging, join, labelled, remark, section, spaced,
};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{GUTTER, Line, WIDE, row};
use crate::units;

const OPERATIONS_LISTED: usize = 64;

pub fn draw(app: &App, screen: &mut Buffer, mut area: Area) {
    let Some(index) = app.outline.selected() else {
        return area.explain(screen, "The module is gone.");
    };
    let (module, figures) = (&app.snapshot.modules[index], app.outline.figures(index));
    area.stack(screen, vec![clip(names::in_full(&module.info), area.width())]);
    let wide = area.width() >= WIDE;
    let width = if wide { (area.width() - GUTTER) / 2 } else { area.width() };
    let section = |title: &str, note, lines| section(title, note, width, lines);
    let unhooked = |kind, key| match app.attaches(kind) {
        true if app.is_hooked(kind) => remark("Waiting for a step.", width),
        true => remark(&format!("Not measured. {key} attaches the hook."), width),
        false => Vec::new(),
    };
    let mode =
        || if app.outline.own { row![tint("self", WARNING)] } else { row![dim("inclusive")] };
    let cost = section("Per step", mode(), cost(app, index, &figures, width));
    let inside = operations::lines(app, index, width, OPERATIONS_LISTED);
    let inside = section("Operations", operations::scope(mode()), inside);
    let experts = experts::section(&module.expert_tokens, width);
    let kernels = kernels::of_module(app, &module.info.path, width);
    let kernels = kernels.unwrap_or_else(|| section("Kernels", row![], unhooked("kernels", "K")));
    let history =
        section("Time", row![dim("recent samples, inclusive")], history(module, wide, width));
    let ranks = section("Ranks", row![dim("inclusive")], ranks(module, width));
    let memory = module.memory.map_or_else(|| unhooked("memory", "m"), |_| memory(&figures, width));
    let memory = section("Memory", row![dim("one micro-batch")], memory);
    let values = module.numerics.as_ref();
    let values = values.map_or_else(|| unhooked("numerics", "N"), |n| numerics::lines(n, width));
    let values = section("Numerics", Line::default(), values);
    let traffic = figures.traffic.map(|traffic| {
        let moved = labelled("moved", plain(units::bytes(traffic.bytes)));
        join([moved, labelled("blocked", plain(units::duration(traffic.blocked_ns)))], blank(3))
    });
    let traffic = section("Traffic", row![dim("per step, all ranks")], Vec::from_iter(traffic));
    let body = if wide {
        let second = spaced([history, experts, ranks, memory, values, traffic]);
        beside(spaced([cost, inside, kernels]), second, width, GUTTER)
    } else {
        spaced([cost, experts, inside, kernels, values, memory, history, ranks, traffic])
    };
    let finding = findings::opened(app, &module.info.path, area.width());
    area.page(screen, spaced([finding, facts(app, index, area.width()), body]), &app.scroll);
}

fn facts(app: &App, index: usize, width: usize) -> Vec<Line> {
    let module = &app.snapshot.modules[index];
    let info = &module.info;
    let mut facts = vec![labelled("params", plain(units::count(info.params)))];
    if info.trainable < info.params {
        facts.push(labelled("trainable", plain(units::count(info.trainable))));
    }
    facts.extend(module.calls.map(|calls| labelled("calls", plain(units::count(calls)))));
    if app.snapshot.run.stages.is_some_and(|stages| stages > 1) && !info.stages.is_empty() {
        let stages: Vec<_> = info.stages.iter().map(u32::to_string).collect();
        facts.push(labelled("stage", plain(stages.join(", "))));
    }
    let hooks = app.digest.placement.on(index).map(|hook| &app.snapshot.hooks[hook]);
    let hooks: Vec<_> =
        hooks.map(|hook| row![tint(&hook.info.kind, owner(hook.info.owner).1)]).collect();
    let hooks = if hooks.is_empty() { row![dim("none")] } else { join(hooks, blank(1)) };
    facts.push(join([row![dim("hooks")], hooks], blank(1)));
    let mut lines = flow(facts, 3, width);
    for (label, shapes) in [("in  ", &module.inputs), ("out ", &module.outputs)] {
        if !shapes.is_empty() {
            lines.extend(hanging(row![dim(label)], &shapes.join("  "), plain("").style, width));
        }
    }
    lines
}

fn cost(app: &App, index: usize, figures: &Figures, width: usize) -> Vec<Line> {
    if figures.flops.is_none() && figures.time_ns.is_none() {
        let remedy = if app.attaches("flops") { " a attaches the hooks." } else { "" };
        return remark(&format!("Not measured.{remedy}"), width);
    }
    let mut passes: Vec<(_, OfPasses)> =
        vec![("forward", |p| p.forward), ("backward", |p| p.backward)];
    if figures.flops.iter().chain(&figures.time_ns).any(|passes| passes.recompute > 0) {
        passes.push(("recompute", |p| p.recompute));
    }
    passes.push(("total", Passes::total));
    let flops = |row: usize| figures.flops.as_ref().map(passes[row].1);
    let time = |row: usize| figures.time_ns.as_ref().map(passes[row].1);
    let rate = |row| Some(ratio(flops(row)?, time(row)?)? * 1e9);
    let stages = &app.snapshot.modules[index].info.stages;
    let runner = app
        .snapshot
        .ranks
        .iter()
        .find(|r| stages.is_empty() || stages.contains(&r.coords.pipeline));
    let peak = runner.and_then(|rank| rank.device.as_ref()?.peak_flops).filter(|&peak| peak > 0);
    let of_peak = |row| Some(rate(row)? / peak? as f64);
    let (step, marks) = (step_on_all_ranks(&app.snapshot), figures.marks);
    let [bound, tilde] = mark_widths(marks);
    let columns = vec![
        Column::text("", 9..9, |row, _| row![plain(passes[row].0)]),
        Column::number("WORK", 10 + bound, |row| {
            figure(flops(row), |flops| marks.work(units::flop(flops as f64)))
        }),
        Column::number("TIME", 7 + tilde, |row| {
            figure(time(row), |ns| marks.time(units::duration(ns)))
        }),
        Column::number("OF STEP", 7, |row| {
            figure(time(row).zip(step).and_then(|(t, s)| ratio(t, s)), |it| marks.time(percent(it)))
        })
        .priority(2),
        Column::number("RATE", 12 + bound + tilde, |row| {
            figure(rate(row), |it| marks.rate(flop_rate(it)))
        })
        .priority(4),
        Column::number("OF PEAK", 7, |row| figure(of_peak(row), |it| marks.rate(percent(it))))
            .priority(3),
        Column::text("", 8..20, |row, width| {
            of_peak(row).map_or(row![], |share| meter(share, width, GOOD))
        })
        .priority(1),
    ];
    let mut lines = Table::new(columns, width).lines(0..passes.len());
    if let Some(peak) = peak {
        let (origin, peak) = (peak_origin(&app.snapshot), flop_rate(peak as f64));
        lines.extend(remark(&format!("One rank's {origin}peak is {peak}."), width));
    }
    lines.extend(marks.legend().lines().flat_map(|line| remark(line, width)));
    if let Some((title, change)) = names::baseline_title(app).zip(app.outline.change(index)) {
        let shifts = [
            labelled("FLOP", names::flops_shift(Some(change))),
            labelled("time", names::time_shift(Some(change))),
            labelled("memory", names::shift(change.activations)),
        ];
        lines.push(join([row![plain(title)]].into_iter().chain(shifts), blank(3)));
    }
    lines
}

/// The cells that `≥` and `~` take.
fn mark_widths(marks: Marks) -> [usize; 2] {
    [marks.lower_bound, marks.estimated].map(usize::from)
}

fn history(module: &ModuleRow, tall: bool, width: usize) -> Vec<Line> {
    let times = &module.recent_time_ns;
    let Some((&least, &most)) = times.iter().min().zip(times.iter().max()) else {
        return Vec::new();
    };
    if tall && times.len() > 1 {
        let points = (0..).zip(times).map(|(x, &time)| Point::single(x, time as f64)).collect();
        let axis = [format!("{} ago", counted(times.len() - 1, "sample")), "latest".into()];
        let label = |nanoseconds: f64| units::duration(nanoseconds as u64);
        return Chart { points, colour: ACCENT, label, from_zero: true, axis }.lines(width, 7);
    }
    let values: Vec<_> = times.iter().map(|&time| time as f64).collect();
    let range = format!("{} to {}", units::duration(least), units::duration(most));
    let range = Marks::of(module).time(range);
    vec![join([sparkline(&values, Some(0.0), width / 2, ACCENT), row![plain(range)]], blank(2))]
}

fn ranks(module: &ModuleRow, width: usize) -> Vec<Line> {
    let (ranks, marks) = (&module.ranks, Marks::of(module));
    let [bound, tilde] = mark_widths(marks);
    let slowest = ranks.iter().filter_map(|rank| Some(rank.time_ns?.total())).max().unwrap_or(0);
    let time = |row: usize, pass: fn(Passes) -> u64| {
        figure(ranks[row].time_ns.map(pass), |ns| marks.time(units::duration(ns)))
    };
    let columns = vec![
        Column::number("RANK", 4, |row| plain(ranks[row].rank.to_string())),
        Column::number("WORK", 10 + bound, |row| {
            figure(ranks[row].flops, |f| marks.work(units::flop(f.total() as f64)))
        })
        .priority(2),
        Column::number("FORWARD", 7 + tilde, |row| time(row, |time| time.forward)),
        Column::number("BACKWARD", 7, |row| time(row, |time| time.backward)),
        Column::number("RATE", 12 + bound + tilde, |row| {
            figure(achieved(ranks[row].flops, ranks[row].time_ns), |it| marks.rate(flop_rate(it)))
        })
        .priority(3),
        Column::text("", 6..24, |row, width| {
            let share = ranks[row].time_ns.and_then(|time| ratio(time.total(), slowest));
            share.map_or(row![], |share| meter(share, width, ACCENT))
        })
        .priority(1),
    ];
    if ranks.is_empty() { Vec::new() } else { Table::new(columns, width).lines(0..ranks.len()) }
}

fn memory(figures: &Figures, width: usize) -> Vec<Line> {
    let held = labelled("held for backward", figure(figures.activations, units::bytes));
    flow([held, labelled("transient peak", figure(figures.peak, units::bytes))], 3, width)
}

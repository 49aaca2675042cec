//! Charts of the run's scalars, and the GPUs' own readings.

use std::collections::BTreeSet;

use ratatui::buffer::Buffer;
use ratatui::style::Color;

use super::host;
use crate::export::milestones::marks;
use crate::export::plain::padding;
use crate::profile::{Bucket, MetricPoint, Range, Snapshot};
use crate::protocol::{Gpu, Real, Step, VALIDATION_LOSS};
use crate::ui::figures::{figure, per_second, ratio, real};
use crate::ui::state::{App, Controls, View};
use crate::ui::theme::{ACCENT, BAD, GOOD, WARNING, bold, dim, plain, tint};
use crate::ui::widgets::bars::sparkline;
use crate::ui::widgets::chart::{Chart, Point, sign};
use crate::ui::widgets::lines::{beside, blank, flow, heading, join, labelled, right, section};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{GUTTER, Line, row};
use crate::units;

const RECENT_STEPS: usize = 200;
const LOWEST_CHART: usize = 5;
const LEARNING_RATE: &str = "Learning rate";
const TOKENS: &str = "Tokens/s";

struct Metric {
    title: &'static str,
    colour: Color,
    from_zero: bool,
    label: fn(f64) -> String,
    of_step: fn(&Step) -> Option<f64>,
    of_bucket: fn(&Bucket) -> Option<Range>,
}

const METRICS: [Metric; 5] = [
    Metric {
        title: "Loss",
        colour: ACCENT,
        from_zero: false,
        label: real,
        of_step: |step| Some(step.loss?.0),
        of_bucket: |bucket| bucket.loss,
    },
    Metric {
        title: "Gradient norm",
        colour: Color::Magenta,
        from_zero: true,
        label: real,
        of_step: |step| Some(step.grad_norm?.0),
        of_bucket: |bucket| bucket.grad_norm,
    },
    Metric {
        title: LEARNING_RATE,
        colour: WARNING,
        from_zero: true,
        label: real,
        of_step: |step| Some(step.lr?.0),
        of_bucket: |bucket| bucket.lr,
    },
    Metric {
        title: TOKENS,
        colour: GOOD,
        from_zero: true,
        label: per_second,
        of_step: |step| Some(ratio(step.tokens?, step.time_ns)? * 1e9),
        of_bucket: |bucket| bucket.tokens_per_s,
    },
    Metric {
        title: "Step time",
        colour: Color::Blue,
        from_zero: true,
        label: |nanoseconds| units::duration(nanoseconds as u64),
        of_step: |step| Some(step.time_ns as f64),
        of_bucket: |bucket| bucket.time_ns,
    },
];

pub const VIEW: View = View { controls: Controls::Metrics, ..View::new("Metrics", '5', draw) };

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let (snapshot, width) = (&*app.snapshot, area.width());
    let below =
        [parameter_groups(snapshot, width), gpus(snapshot, width), host::lines(snapshot, width)]
            .concat();
    let known: Vec<_> = known(snapshot).collect();
    let Some((first, rest)) = known.split_first() else {
        return area.explain(screen, "The charts appear after the first step.");
    };
    let across = if width >= 60 { 2 } else { 1 };
    let rows = rest.len().div_ceil(across);
    // The job's own scalars begin on the first page, so that they are found.
    let logged: Vec<_> = snapshot.metrics.iter().filter(|it| it.0 != VALIDATION_LOSS).collect();
    let peek = if logged.is_empty() { 0 } else { 2 };
    let room = area.height().saturating_sub(below.len() + peek);
    let height = (room / (rows + 1)).max(LOWEST_CHART);
    let gap = usize::from(height > 8);
    let chart = |metric: &Metric, width, height: usize| {
        let mut lines = metric.chart(snapshot, app.whole_run, width, height - gap);
        lines.resize(height, Line::default());
        lines
    };
    let (top, half) =
        (room.saturating_sub(rows * height).max(height), width.saturating_sub(GUTTER) / 2);
    let mut lines = match snapshot.metrics.get(VALIDATION_LOSS) {
        None => chart(first, width, top),
        Some(series) if across == 1 => {
            [chart(first, width, top), validation_chart(series, width, height)].concat()
        }
        Some(series) => beside(
            chart(first, half, top),
            validation_chart(series, half, top - gap),
            half,
            width - 2 * half,
        ),
    };
    for metrics in rest.chunks(across) {
        lines.extend(match metrics {
            [one, other] => {
                beside(chart(one, half, height), chart(other, half, height), half, width - 2 * half)
            }
            _ => chart(metrics[0], width, height),
        });
    }
    lines.extend(below);
    for series in logged.chunks(across) {
        let chart = |at: usize, width| {
            logged_chart(series[at].0, series[at].1, app.whole_run, width, height)
        };
        lines.extend(match series.len() {
            2 => beside(chart(0, half), chart(1, half), half, width - 2 * half),
            _ => chart(0, width),
        });
    }
    area.page(screen, lines, &app.scroll);
}

/// A scalar that the job logs, over the job's own step numbers.
fn logged_chart(
    name: &str,
    series: &[MetricPoint],
    whole_run: bool,
    width: usize,
    height: usize,
) -> Vec<Line> {
    let shown = &series[if whole_run { 0 } else { series.len().saturating_sub(RECENT_STEPS) }..];
    scalar_chart(name, "logged".into(), shown, width, height)
}

fn validation_chart(series: &[MetricPoint], width: usize, height: usize) -> Vec<Line> {
    let lowest = MetricPoint::lowest(series);
    let note = lowest.map(|it| format!("best at {}", it.step)).unwrap_or_default();
    scalar_chart("Validation loss", note, series, width, height)
}

fn scalar_chart(
    name: &str,
    note: String,
    shown: &[MetricPoint],
    width: usize,
    height: usize,
) -> Vec<Line> {
    let Some((first, last)) = shown.first().zip(shown.last()) else { return Vec::new() };
    let points = shown.iter().map(|it| Point::single(it.step, it.value.0)).collect();
    let axis = [format!("step {}", first.step), last.step.to_string()];
    let chart = Chart { points, colour: ACCENT, label: real, from_zero: false, axis };
    let title = heading(name, row![bold(real(last.value.0)), dim(format!("  {note}"))], width);
    [vec![title], chart.lines(width, height.saturating_sub(1))].concat()
}

/// The most telling chart that the source has figures for.
pub fn lead(snapshot: &Snapshot, width: usize, height: usize) -> Vec<Line> {
    known(snapshot).next().unwrap_or(&METRICS[0]).chart(snapshot, true, width, height)
}

fn known(snapshot: &Snapshot) -> impl Iterator<Item = &'static Metric> {
    METRICS
        .iter()
        .filter(|metric| snapshot.steps.iter().any(|step| (metric.of_step)(step).is_some()))
}

impl Metric {
    fn chart(
        &self,
        snapshot: &Snapshot,
        whole_run: bool,
        width: usize,
        height: usize,
    ) -> Vec<Line> {
        let recent = &snapshot.steps[snapshot.steps.len().saturating_sub(RECENT_STEPS)..];
        let (points, skipped): (Vec<_>, _) = if whole_run && !snapshot.history.is_empty() {
            let points = snapshot.history.iter().filter_map(|bucket| self.point(bucket));
            let skipped = snapshot.history.iter().map(|bucket| bucket.skipped);
            (points.collect(), skipped.fold(0, u64::saturating_add))
        } else {
            let point = |step: &Step| Some(Point::single(step.step, (self.of_step)(step)?));
            let skipped = recent.iter().filter(|step| step.skipped).count();
            (recent.iter().filter_map(point).collect(), skipped as u64)
        };
        let last = recent.iter().rev().find_map(self.of_step);
        let mut notes =
            vec![row![last.map_or(figure(last, real), |last| bold((self.label)(last)))]];
        if self.title == METRICS[0].title {
            notes.push(row![dim(if whole_run { "whole run" } else { "recent steps" })]);
            notes.extend((skipped > 0).then(|| row![tint(format!("{skipped} skipped"), BAD)]));
        }
        if self.title == TOKENS {
            notes.extend(padding(&snapshot.rates).map(|text| row![dim(text)]));
        }
        if self.title == LEARNING_RATE && !learning_rates(snapshot).is_empty() {
            notes.push(row![dim("group 0")]);
        }
        let axis = match points.first() {
            Some(first) => [format!("step {}", first.x), snapshot.step.to_string()],
            None => Default::default(),
        };
        let (colour, label, from_zero) = (self.colour, self.label, self.from_zero);
        let chart = Chart { points, colour, label, from_zero, axis };
        let mut marks = marks(snapshot);
        // A bucket's point stands at its first step.
        let last_x = chart.points.last().map_or(0, |point| point.x);
        marks.iter_mut().for_each(|(step, _)| *step = last_x.min(*step));
        if self.title == METRICS[0].title {
            let kinds: BTreeSet<_> = chart.marks_within(&marks).map(|it| it.1).collect();
            notes
                .extend(kinds.into_iter().map(|it| row![sign(it), dim(format!(" {}", it.name()))]));
        }
        let title = heading(self.title, join(notes, blank(2)), width);
        [vec![title], chart.with_marks(&marks, width, height.saturating_sub(1))].concat()
    }

    /// A run of steps that has no finite value because all were skipped is marked as such.
    fn point(&self, bucket: &Bucket) -> Option<Point> {
        let x = bucket.first_step;
        match (self.of_bucket)(bucket) {
            Some(Range { min, mean, max, .. }) => {
                Some(Point { x, min: min.0, mean: mean.0, max: max.0 })
            }
            None => (bucket.skipped > 0).then(|| Point::single(x, f64::NAN)),
        }
    }
}

/// The learning rate of each parameter group in the last step, if there are several.
fn learning_rates(snapshot: &Snapshot) -> &[Real] {
    snapshot.steps.last().map_or(&[], |step| &step.lrs)
}

fn parameter_groups(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let rates = learning_rates(snapshot).iter().enumerate();
    let rates = rates.map(|(group, rate)| labelled(&format!("{group}:"), plain(real(rate.0))));
    section("Learning rates", row![dim("by parameter group")], width, flow(rates, 3, width))
}

fn gpus(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let readings = &snapshot.hardware.gpus;
    let Some(latest) = readings.last().filter(|gpus| !gpus.is_empty()) else { return Vec::new() };
    let series = |title, colour, value: fn(&Gpu) -> Option<f64>, show: fn(f64) -> String| {
        Column::text(title, 14..36, move |row, width| {
            // MIG instances of one GPU share its index.
            let of_gpu = readings.iter().filter_map(|reading| reading.get(row));
            let of_gpu = of_gpu.filter(|gpu| gpu.index == latest[row].index);
            let values: Vec<_> = of_gpu.filter_map(value).collect();
            let now = right(row![figure(value(&latest[row]), show)], 8);
            join([now, sparkline(&values, Some(0.0), width - 9, colour)], blank(1))
        })
    };
    let columns = vec![
        Column::number("GPU", 3, |row| plain(latest[row].index.to_string())),
        Column::text("NAME", 16..24, |row, _| row![plain(&latest[row].name)]).priority(1),
        series(
            "    BUSY",
            GOOD,
            |gpu| gpu.utilisation_percent.map(f64::from),
            |v| format!("{v:.0}%"),
        ),
        series("  MEMORY", ACCENT, |gpu| Some(gpu.memory_used? as f64), |v| units::bytes(v as u64)),
        Column::number("OF", 8, |row| figure(latest[row].memory_total, units::bytes)).priority(2),
        series(
            "   POWER",
            WARNING,
            |gpu| gpu.power_mw.map(f64::from),
            |v| format!("{:.0} W", v / 1e3),
        )
        .priority(4),
        series("    TEMP", BAD, |gpu| gpu.temperature_c.map(f64::from), |v| format!("{v:.0} °C"))
            .priority(3),
    ];
    let table = Table::new(columns, width).lines(0..latest.len());
    [vec![heading("GPUs", row![dim("from NVML")], width)], table].concat()
}

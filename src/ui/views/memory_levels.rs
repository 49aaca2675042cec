//! The memory that ranks hold between steps, which is read with no hook attached.

use crate::profile::Snapshot;
use crate::protocol::MemoryReading;
use crate::ui::theme::{ACCENT, bold, dim};
use crate::ui::widgets::chart::{Chart, Point};
use crate::ui::widgets::lines::{beside, heading, labelled};
use crate::ui::widgets::{GUTTER, Line, row};
use crate::units;

/// The fullest rank's figures, for the header: its GPU's first.
pub fn figures(snapshot: &Snapshot) -> [Option<Line>; 2] {
    let readings = snapshot.ranks.iter().filter_map(|rank| rank.memory);
    let gpu = readings.clone().filter_map(|it| it.allocator).max_by_key(|it| it.peak).map(|it| {
        let gib = |bytes: u64| units::three_digits(bytes as f64 / f64::from(1 << 30));
        row![dim("gpu "), bold(gib(it.peak)), dim(format!("/{} GiB", gib(it.capacity)))]
    });
    let host = readings.filter_map(|it| it.resident).max();
    [gpu, host.map(|held| labelled("host", bold(units::bytes(held))))]
}

/// Charts of the fullest rank's memory over the whole run, or nothing without readings.
pub fn charts(snapshot: &Snapshot, width: usize, height: usize) -> Vec<Line> {
    let chart = |title, width, level: fn(&MemoryReading) -> Option<u64>| {
        let point = |it: &MemoryReading| Some(Point::single(it.step, level(it)? as f64));
        let points: Vec<_> = snapshot.memory.iter().filter_map(point).collect();
        let axis = [format!("step {}", points.first()?.x), points.last()?.x.to_string()];
        let label = |value| units::bytes(value as u64);
        let chart = Chart { points, colour: ACCENT, label, from_zero: true, axis };
        let title = heading(title, row![dim("between steps")], width);
        Some([vec![title], chart.lines(width, height.saturating_sub(1))].concat())
    };
    let half = width.saturating_sub(GUTTER) / 2;
    match chart("GPU", half, |it| Some(it.allocator?.allocated)) {
        Some(gpu) => {
            let host = chart("Host", half, |it| it.resident).unwrap_or_default();
            beside(gpu, host, half, width - 2 * half)
        }
        None => chart("Resident", width, |it| it.resident).unwrap_or_default(),
    }
}

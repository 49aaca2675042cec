//! The processors, memory and disk of the host that the supervisor runs on.

use crate::profile::Snapshot;
use crate::protocol::HostReading;
use crate::ui::theme::{GOOD, WARNING, bold, dim, strong};
use crate::ui::widgets::bars::sparkline;
use crate::ui::widgets::lines::{blank, flow, join, labelled, section};
use crate::ui::widgets::{Line, row};
use crate::units;

/// Less than this share of the memory or the disk left stands out.
const LITTLE_LEFT: f64 = 0.05;
const TREND_WIDTH: usize = 16;

/// `cpu 40%`, `ram 12.0 GiB free` and `disk 80.0 GiB free`, each with whether it is nearly used up.
pub fn figures(reading: &HostReading) -> [Option<(bool, Line)>; 3] {
    let left = |name, free: Option<u64>, total: Option<u64>| {
        let (free, total) = free.zip(total)?;
        let is_low = (free as f64) < total as f64 * LITTLE_LEFT;
        let amount =
            if is_low { strong(units::bytes(free), WARNING) } else { bold(units::bytes(free)) };
        Some((is_low, join([labelled(name, amount), row![dim("free")]], blank(1))))
    };
    [
        reading.cpu_percent.map(|busy| (false, labelled("cpu", bold(format!("{busy}%"))))),
        left("ram", reading.memory_free, reading.memory_total),
        left("disk", reading.disk_free, reading.disk_total),
    ]
}

pub fn lines(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let readings = &snapshot.hardware.host;
    let Some(last) = readings.last() else { return Vec::new() };
    let [cpu, memory, disk] = figures(last).map(|figure| Some(figure?.1));
    let busy: Vec<_> = readings.iter().filter_map(|it| Some(f64::from(it.cpu_percent?))).collect();
    let cpu = cpu.map(|cpu| join([cpu, sparkline(&busy, Some(0.0), TREND_WIDTH, GOOD)], blank(1)));
    section(
        "Host",
        Line::default(),
        width,
        flow([cpu, memory, disk].into_iter().flatten(), 3, width),
    )
}

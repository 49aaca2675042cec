//! The parts of a snapshot's plain text that only some runs have.

use super::grid::{cells, grid, module_name, or_unknown};
use crate::profile::{KernelRow, KernelTable, Snapshot};
use crate::protocol::{CollectiveTraffic, Compilation, Frame};
use crate::text::{counted, printable};
use crate::units;

const ROWS_SHOWN: usize = 15;
const NAME_LENGTH: usize = 60;

/// Each section, after a blank line.
pub fn sections(snapshot: &Snapshot) -> String {
    let sections = [
        (!snapshot.collectives.is_empty()).then(|| collectives(&snapshot.collectives)),
        snapshot.compilation.as_deref().filter(|it| !it.is_empty()).map(compilation),
        snapshot.kernels.as_deref().map(kernels),
    ];
    sections.into_iter().flatten().map(|section| format!("\n{section}")).collect()
}

fn collectives(all: &[CollectiveTraffic]) -> String {
    let row = |it: &CollectiveTraffic| {
        let (ranks, calls) = (it.ranks.to_string(), units::count(it.calls));
        let (bytes, wait) = (units::bytes(it.bytes), units::duration(it.wait_ns));
        cells([&it.operation, &it.group, &ranks, &calls, &bytes, &wait])
    };
    let titles = cells(["COLLECTIVE", "GROUP", "RANKS", "CALLS", "BYTES", "WAIT"]);
    table("llrrrr", titles, all, row)
}

fn compilation(it: &Compilation) -> String {
    let (graphs, time) = (counted(it.graphs.len(), "graph"), units::duration(it.compile_ns));
    let summary = format!("torch.compile: {graphs} in {time}\n");
    let breaks = table("lrl", cells(["BREAK AT", "COUNT", "REASON"]), &it.breaks, |it| {
        let source = or_unknown(it.source.as_ref(), Frame::short);
        cells([&source, &it.count.to_string(), it.reason.lines().next().unwrap_or_default()])
    });
    summary + &breaks
}

fn kernels(it: &KernelTable) -> String {
    let mut text = String::new();
    text.extend(it.unavailable.iter().map(|why| format!("No kernels: {}\n", printable(why))));
    if let Some(idle_ns) = it.idle_ns {
        let (idle, whole) = (units::duration(idle_ns), units::duration(it.time_ns));
        text += &format!("In step {} the GPU was idle for {idle} of {whole}.\n", it.step);
    }
    let title = if it.on_gpu { "KERNEL" } else { "OPERATOR" };
    let titles = cells([title, "MODULE", "PHASE", "CALLS", "TIME", "RATE"]);
    text + &table("lllrrr", titles, &it.kernels, |kernel| {
        let name: String = kernel_name(&kernel.name).chars().take(NAME_LENGTH).collect();
        let module = or_unknown(kernel.module.as_deref(), |path| module_name(path).into());
        let (calls, time) = (units::count(kernel.calls), units::duration(kernel.time_ns));
        let rate = or_unknown(kernel_rate(kernel), |rate| units::flop(rate) + "/s");
        cells([&name, &module, kernel.phase.name(), &calls, &time, &rate])
    })
}

fn table<T>(align: &str, titles: Vec<String>, all: &[T], row: fn(&T) -> Vec<String>) -> String {
    let rows = all.iter().take(ROWS_SHOWN).map(row);
    let text = grid(align, &Vec::from_iter([titles].into_iter().chain(rows)));
    match all.len() {
        0 => String::new(),
        1..=ROWS_SHOWN => text,
        count => format!("{text}and {} more\n", count - ROWS_SHOWN),
    }
}

/// A kernel's name without the namespaces that nearly all of them have.
pub fn kernel_name(name: &str) -> String {
    let name = name.trim_start_matches("void ").trim_start_matches("aten::");
    name.replace("at::native::", "").replace("(anonymous namespace)::", "")
}

/// The FLOP/s that a kernel achieved, if it does counted work.
pub fn kernel_rate(kernel: &KernelRow) -> Option<f64> {
    let flops = kernel.flops.filter(|&flops| flops > 0 && kernel.time_ns > 0)?;
    Some(flops as f64 * 1e9 / kernel.time_ns as f64)
}

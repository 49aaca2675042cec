//! One profiled step as a table of kernels and gaps, and as spans for a trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::runs::{Mark, Run, mark_at};
use crate::protocol::{Gap, Kernel, Kernels, TraceSpan};

const GAPS_LISTED: usize = 20;

/// `own` is the step's range of marks. The mark after those is the step's end.
pub fn of_step(
    step: u64,
    runs: &[Run],
    marks: &[Mark],
    own: &Range<usize>,
    on_gpu: bool,
) -> Kernels {
    let mut sums = BTreeMap::new();
    for run in runs.iter().filter(|run| own.contains(&run.mark)) {
        let (attribution, name) = (marks[run.mark].attribution, &run.event.name);
        let (module, phase) = (attribution.module.map(|it| it as u32), attribution.charged_phase());
        let empty =
            || Kernel { module, name: name.clone(), phase, calls: 0, time_ns: 0, flops: Some(0) };
        let sum = sums.entry((module, phase, name)).or_insert_with(empty);
        (sum.calls, sum.time_ns) = (sum.calls + 1, sum.time_ns.saturating_add(run.event.time_ns));
        sum.flops = sum.flops.zip(run.flops).map(|(sum, flops)| sum.saturating_add(flops));
    }
    let time_ns = marks[own.end].start_ns.saturating_sub(marks[own.start].start_ns);
    let kernels = sums.into_values().collect();
    let mut table = Kernels { step, on_gpu, time_ns, kernels, ..Kernels::default() };
    if on_gpu {
        add_gaps(&mut table, runs, marks, own);
    }
    table
}

/// On the GPU a step lasts from its first kernel to the next step's first, or else to its own last.
/// Before that, the GPU may have been busy with work that the profiler did not see.
fn add_gaps(table: &mut Kernels, runs: &[Run], marks: &[Mark], own: &Range<usize>) {
    let Some(first) = runs.iter().position(|run| own.contains(&run.mark)) else { return };
    let last = runs.iter().rposition(|run| own.contains(&run.mark)).unwrap_or(first);
    let began_ns = runs[first].event.start_ns;
    let mut busy_until_ns = runs[..=first].iter().map(|it| it.event.end_ns()).max().unwrap_or(0);
    for (index, run) in runs.iter().enumerate().take(last + 2).skip(first + 1) {
        let starts_ns = run.event.start_ns;
        if starts_ns > busy_until_ns {
            // The gap is due to what the host did then, unless it had already queued the kernel.
            let mark = mark_at(marks, busy_until_ns.midpoint(starts_ns)).min(run.mark);
            let attribution = marks[mark].attribution;
            table.gaps.push(Gap {
                start_ns: busy_until_ns - began_ns,
                time_ns: starts_ns - busy_until_ns,
                phase: attribution.charged_phase(),
                module: attribution.module.map(|it| it as u32),
                before: run.event.name.clone(),
            });
        }
        busy_until_ns =
            busy_until_ns.max(if index > last { starts_ns } else { run.event.end_ns() });
    }
    table.time_ns = busy_until_ns - began_ns;
    table.idle_ns = Some(table.gaps.iter().map(|gap| gap.time_ns).sum());
    table.gaps.sort_by_key(|gap| Reverse(gap.time_ns));
    table.gaps.truncate(GAPS_LISTED);
}

pub fn trace(runs: &[Run], marks: &[Mark], own: &Range<usize>, on_gpu: bool) -> Vec<TraceSpan> {
    let span = |run: &Run| TraceSpan {
        name: run.event.name.clone(),
        phase: Some(marks[run.mark].attribution.charged_phase()),
        start_ns: run.event.start_ns,
        time_ns: run.event.time_ns,
        on_gpu,
    };
    runs.iter().filter(|run| own.contains(&run.mark)).map(span).collect()
}

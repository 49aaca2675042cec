//! Gives each operator or kernel that the profiler saw its FLOPs and its place in the step.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::{Result, ensure};

use crate::engine::ffi::profiler::{Event, EventKind, Recording};
use crate::engine::probes::segments::Attribution;

/// The start of a segment, on the host.
pub struct Mark {
    /// How many outermost operators had begun. Unlike two clocks, this count cannot disagree.
    pub first_operator: usize,
    pub start_ns: u64,
    pub attribution: Attribution,
}

/// One run of a kernel, or on a CPU of an outermost operator.
pub struct Run<'a> {
    pub event: &'a Event,
    /// The index of the mark under which the host asked for it.
    pub mark: usize,
    pub flops: Option<u64>,
}

/// The runs, in the order in which they began.
pub fn of<'a>(recording: &'a Recording, marks: &[Mark], on_gpu: bool) -> Result<Vec<Run<'a>>> {
    let outermost = outermost_operators(&recording.events);
    ensure!(outermost.len() == recording.flops.len(), "the profiler lost some operators");
    let operator = |(index, (event, &flops))| {
        let mark = marks.partition_point(|mark| mark.first_operator <= index).saturating_sub(1);
        Run { event, mark, flops }
    };
    let operators = outermost.into_iter().zip(&recording.flops).enumerate().map(operator);
    let operators: Vec<_> = operators.collect();
    if !on_gpu {
        return Ok(operators
            .into_iter()
            .filter(|it| it.event.name.starts_with("aten::"))
            .collect());
    }
    let runs = kernels(&recording.events, &operators, marks);
    ensure!(
        !runs.is_empty(),
        "CUPTI reported nothing: it is missing, in use or forbidden. KINETO_LOG_LEVEL=2 logs which"
    );
    Ok(runs)
}

/// The mark that was in force at this Unix time.
pub fn mark_at(marks: &[Mark], time_ns: u64) -> usize {
    marks.partition_point(|mark| mark.start_ns <= time_ns).saturating_sub(1)
}

fn outermost_operators(events: &[Event]) -> Vec<&Event> {
    let mut operators: Vec<_> = events.iter().filter(|it| it.kind == EventKind::Operator).collect();
    operators.sort_by_key(|it| (it.start_ns, Reverse(it.time_ns)));
    operators.dedup_by(|later, outer| later.start_ns < outer.end_ns());
    operators
}

fn kernels<'a>(events: &'a [Event], operators: &[Run], marks: &[Mark]) -> Vec<Run<'a>> {
    let starts = |kind| -> HashMap<_, _> {
        events.iter().filter(|it| it.kind == kind).map(|it| (it.id, it.start_ns)).collect()
    };
    let (operator_starts, launches) = (starts(EventKind::Operator), starts(EventKind::Launch));
    let on_gpu = events.iter().filter(|it| matches!(it.kind, EventKind::Kernel | EventKind::Copy));
    // Each kernel with when it was asked for, and the outermost operator that ran then.
    let asked = on_gpu.filter(|it| it.time_ns > 0).filter_map(|event| {
        let asked_ns = *operator_starts.get(&event.operator_id).or(launches.get(&event.id))?;
        let last = operators.partition_point(|it| it.event.start_ns <= asked_ns).checked_sub(1);
        Some((event, asked_ns, last.filter(|&it| asked_ns <= operators[it].event.end_ns())))
    });
    let asked: Vec<_> = asked.collect();
    // Which of an operator's kernels did its work is unknown, so they share it by their time.
    let mut kernel_ns = vec![0_u128; operators.len()];
    for &(event, _, operator) in asked.iter().filter(|it| it.0.kind == EventKind::Kernel) {
        operator.into_iter().for_each(|index| kernel_ns[index] += u128::from(event.time_ns));
    }
    let run = |(event, asked_ns, operator): (&'a Event, u64, Option<usize>)| {
        let share = |index: usize| {
            let flops = u128::from(operators[index].flops?);
            Some((flops * u128::from(event.time_ns) / kernel_ns[index]) as u64)
        };
        Run {
            event,
            mark: operator.map_or_else(|| mark_at(marks, asked_ns), |it| operators[it].mark),
            flops: if event.kind == EventKind::Copy { Some(0) } else { operator.and_then(share) },
        }
    };
    let mut runs: Vec<_> = asked.into_iter().map(run).collect();
    runs.sort_by_key(|run| run.event.start_ns);
    runs
}

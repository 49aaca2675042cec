//! The memory that a rank holds between steps keeps growing.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_module};
use crate::protocol::{Fact, Finding, MemoryReading, Retained, Severity};
use crate::text::counted;
use crate::units::{bytes, duration};

const WARM_UP_STEPS: u64 = 8;
const FEWEST_READINGS: usize = 12;
const FEWEST_STEPS: u64 = 24;
const LEAST_GROWTH: u64 = 64 << 20;
/// Growth that leaves less time than this is an error.
const SOON_NS: f64 = 3600e9;

#[derive(Clone, Copy)]
pub struct Growth {
    rank: u32,
    on_device: bool,
    since_step: u64,
    per_step: f64,
    latest: MemoryReading,
}

pub fn check(evidence: &Evidence) -> Option<Growth> {
    let mut found = Vec::new();
    for (&rank, state) in &evidence.profile.ranks {
        let series = &state.memory;
        let (Some(first), Some(&latest)) = (series.whole_run.first(), series.recent.back()) else {
            continue;
        };
        let recent = Vec::from(series.recent.clone());
        let whole_run = [&series.whole_run[..], &[latest]].concat();
        let periods = [&whole_run[..], &recent, &recent[recent.len() / 2..]];
        for on_device in [true, false] {
            let growth = periods.iter().find_map(|readings| {
                let warm =
                    readings.iter().filter(|it| it.step > first.step.saturating_add(WARM_UP_STEPS));
                let levels: Vec<_> =
                    warm.filter_map(|it| Some((it.step, level(it, on_device)?))).collect();
                Some((levels.first()?.0, steady_rate(&levels)?))
            });
            found.extend(growth.map(|(since_step, per_step)| Growth {
                rank,
                on_device,
                since_step,
                per_step,
                latest,
            }));
        }
    }
    found.into_iter().max_by(|a, b| a.per_step.total_cmp(&b.per_step))
}

fn level(reading: &MemoryReading, on_device: bool) -> Option<u64> {
    if on_device { Some(reading.allocator?.allocated) } else { reading.resident }
}

/// The bytes per step, if the lowest level rises in every part of the period and is still rising.
/// A cache that fills, or an allocator that grows in one jump, does not.
fn steady_rate(levels: &[(u64, u64)]) -> Option<f64> {
    let floor = |part: &[(u64, u64)]| part.iter().copied().min_by_key(|&(_, level)| level);
    let rate = |from: (u64, u64), to: (u64, u64)| {
        (to.1 as f64 - from.1 as f64) / to.0.saturating_sub(from.0).max(1) as f64
    };
    if levels.len() < FEWEST_READINGS {
        return None;
    }
    let parts = levels.rchunks(levels.len() / 6).rev();
    let floors: Vec<_> = parts.filter_map(floor).chain(levels.last().copied()).collect();
    let (first, last) = (floors[0], floors[floors.len() - 1]);
    let overall = rate(first, last);
    let is_steady =
        floors.windows(2).all(|it| it[0].0 == it[1].0 || rate(it[0], it[1]) > overall / 8.0);
    // After a cache has filled, the heap still creeps up for a while, but far more slowly.
    let goes_on = rate(floors[floors.len() - 3], last) > overall / 2.5;
    let is_large = last.1.saturating_sub(first.1) >= LEAST_GROWTH;
    (is_steady && goes_on && is_large && last.0.saturating_sub(first.0) >= FEWEST_STEPS)
        .then_some(overall)
}

pub fn describe(growth: Growth, evidence: &Evidence) -> Finding {
    let Growth { rank, on_device, since_step, per_step, latest } = growth;
    let room = match latest.allocator.filter(|_| on_device) {
        Some(allocator) => Some(allocator.capacity.saturating_sub(allocator.peak)),
        None => evidence.free_memory(),
    };
    let step_ns = evidence.profile.ranks[&rank].recent().step_ns();
    let left_ns = room.zip(step_ns).map(|(room, step_ns)| room as f64 / per_step * step_ns);
    let mut message = format!(
        "Rank {rank}'s {} memory grows by {} a step, and is at {}",
        if on_device { "GPU" } else { "host" },
        bytes(per_step as u64),
        bytes(level(&latest, on_device).unwrap_or(0)),
    );
    message += &left_ns
        .map_or(".".into(), |it| format!(": it runs out in about {}.", duration(it as u64)));
    let retained = evidence.facts_of(rank).find_map(Fact::try_as_retained_ref);
    let explains = |it: &&Retained| it.holds_graph || it.bytes as f64 > per_step / 4.0;
    let mut remedy = "Look for a list or a cache that every step adds to.";
    let kept = retained.filter(explains);
    if let Some(Retained { holds_graph: true, .. }) = kept {
        message += " Each step's autograd graph is kept alive, with what it has saved.";
        remedy = "Call .item() or .detach() on the loss or output that is added up or stored.";
    } else if let Some(Retained { tensors, bytes: size, module, largest: Some(largest), .. }) = kept
    {
        let maker =
            module.as_deref().map_or(String::new(), |it| format!(" in {}", quote_module(it)));
        let (count, size) = (counted(*tensors as usize, "tensor"), bytes(*size));
        message += &format!(
            " The job keeps {count} ({size}) made{maker} in each step; the largest is {largest}."
        );
        if kept.is_some_and(|it| it.source_is_rough && it.source.is_some()) {
            message += " It is made somewhere in the `forward` that begins at this line.";
        }
        remedy = "Look for the hook, list or cache that stores this tensor, and bound it.";
    }
    let severity =
        if left_ns.is_some_and(|it| it < SOON_NS) { Severity::Error } else { Severity::Warning };
    let module = kept.and_then(|it| it.module.clone());
    let source = kept.filter(|it| !it.holds_graph).and_then(|it| it.source.as_ref());
    Finding {
        severity,
        module,
        rank: Some(rank),
        step: Some(since_step),
        ..finding(message, remedy)
    }
    .at(source)
}

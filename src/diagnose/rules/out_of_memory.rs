//! An allocation has failed, or the kernel has killed a rank for want of memory.

use crate::diagnose::ending::{blame, blamed_rank};
use crate::diagnose::evidence::Evidence;
use crate::diagnose::first_cause::{FirstCause, first_cause};
use crate::diagnose::wording::{at_point, error};
use crate::protocol::{Ending, Exit, Fact, FailedAllocation, Finding, Severity};
use crate::units::bytes;

const SMALLER: &str = "Use smaller batches or shorter samples, or checkpoint the activations.";

pub enum Symptom<'a> {
    /// The rank, the allocation, and whether the rank has ended on it.
    Allocation(u32, &'a FailedAllocation, bool),
    Killed(&'a Ending),
    EngineRank(u32),
}

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Symptom<'a>> {
    if let Some((rank, process)) = blamed_rank(evidence.profile) {
        return process.ran_out_of_memory().then_some(Symptom::EngineRank(rank));
    }
    let died = match first_cause(evidence.profile) {
        Some(FirstCause::Died(it)) if it.exit == Some(Exit::OutOfMemory) => {
            return Some(Symptom::Killed(it));
        }
        Some(FirstCause::Died(it)) if it.raised.as_ref().is_some_and(|it| it.out_of_memory) => {
            Some(it.rank)
        }
        _ => None,
    };
    evidence.facts.iter().rev().find_map(|&(rank, fact)| match fact {
        Fact::OutOfMemory(failed) if died.is_none_or(|died| died == rank) => {
            Some(Symptom::Allocation(rank, failed, died.is_some()))
        }
        _ => None,
    })
}

pub fn describe(symptom: Symptom, evidence: &Evidence) -> Finding {
    match symptom {
        Symptom::Allocation(rank, failed, is_fatal) => {
            let asked = failed.asked.map_or("more".into(), bytes);
            let place = if failed.on_device { "GPU" } else { "host" };
            let goes_on = !is_fatal && evidence.profile.step >= failed.point.step.unwrap_or(1);
            let message = format!(
                "Rank {rank} could not get {asked} of {place} memory {}.{}{}",
                at_point(&failed.point),
                holders(failed),
                if goes_on { " The job has gone on." } else { "" }
            );
            let capacity = failed.reading.allocator.map(|it| it.capacity);
            let room = if failed.on_device { capacity } else { evidence.free_memory() };
            let remedy = match failed.asked.zip(room) {
                Some((asked, room)) if asked > room => {
                    "This one tensor is more than there is room for: look at its shape."
                }
                _ => SMALLER,
            };
            let severity = if goes_on { Severity::Warning } else { Severity::Error };
            let finding = Finding { severity, ..error(message, remedy) };
            finding.on(rank, &failed.point).with_stack(&failed.stack)
        }
        Symptom::Killed(Ending { rank, is_worker, last_point, last_stack, .. }) => {
            let who = if *is_worker { "a loader's worker of rank" } else { "rank" };
            let series = evidence.profile.ranks.get(rank).map(|rank| &rank.memory.recent);
            let held = series.and_then(|it| it.back()?.resident).filter(|_| !is_worker);
            let held = held.map(|held| format!("; between steps it held {}", bytes(held)));
            let seen =
                last_point.step.map(|_| format!("; it was last seen {}", at_point(last_point)));
            let [held, seen] = [held, seen].map(Option::unwrap_or_default);
            let message = format!(
                "The host ran out of memory, and the kernel killed {who} {rank} (SIGKILL){seen}{held}."
            );
            let remedy = "Use smaller batches or fewer loader workers, or ask for more memory.";
            error(message, remedy).on(*rank, last_point).with_stack(last_stack)
        }
        Symptom::EngineRank(rank) => {
            blame(evidence.profile, rank, "`dstop plan` shows a layout and a micro-batch that fit.")
        }
    }
}

fn holders(FailedAllocation { held, reading, on_device, .. }: &FailedAllocation) -> String {
    let allocator = reading.allocator.filter(|_| *on_device);
    let Some(total) = allocator.map(|it| it.allocated).or(reading.resident) else {
        return String::new();
    };
    let parts =
        [("parameters", held.params), ("gradients", held.grads), ("optimizer", held.optimizer)];
    let known = parts.iter().filter_map(|(name, size)| Some((name, size.filter(|&it| it > 0)?)));
    // Weights on a GPU are no part of the host's memory.
    let known = known.filter(|_| *on_device || reading.allocator.is_none());
    let rest = total.saturating_sub(known.clone().fold(0, |sum, it| it.1.saturating_add(sum)));
    let list: String = known.map(|(name, size)| format!("{name} {}, ", bytes(size))).collect();
    let cache = allocator.map_or(String::new(), |it| {
        let (cached, capacity) = (bytes(it.reserved.saturating_sub(total)), bytes(it.capacity));
        format!(" Another {cached} was cached but unusable, of the GPU's {capacity}.")
    });
    let (total, rest) = (bytes(total), bytes(rest));
    format!(" It held {total}: {list}activations and all else {rest}.{cache}")
}

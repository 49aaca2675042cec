//! `torch.compile` keeps compiling the same function.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::protocol::{Finding, Recompiled};
use crate::units::duration;

/// Training, evaluation and a last short batch of each may well compile in this many steps less one.
const FEWEST_STEPS: u64 = 5;

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(u32, &'a Recompiled)> {
    let lists =
        evidence.facts.iter().filter_map(|&(rank, it)| Some((rank, it.try_as_recompiles_ref()?)));
    let all = lists.flat_map(|(rank, functions)| functions.iter().map(move |it| (rank, it)));
    all.filter(|(_, it)| it.steps >= FEWEST_STEPS).min_by_key(|(_, it)| u64::MAX - it.steps)
}

pub fn describe((rank, it): (u32, &Recompiled), _: &Evidence) -> Finding {
    let mut message = format!(
        "torch.compile has compiled `{}` ({}) again in {} of steps {} to {}, which took {}.",
        it.function.function,
        it.function.short(),
        it.steps,
        it.first_step,
        it.last_step,
        duration(it.time_ns)
    );
    message.extend(it.guard.as_ref().map(|guard| format!(" The guard that failed: {guard}")));
    let remedy = "Keep that value in a tensor or outside the compiled code, or mark a size that \
                  varies as dynamic. At its limit torch gives up and runs the function eagerly.";
    let finding =
        Finding { rank: Some(rank), step: Some(it.first_step), ..finding(message, remedy) };
    finding.at(it.guard_source.as_ref().or(Some(&it.function)))
}

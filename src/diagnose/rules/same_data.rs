//! Replicas read the same batches, so all but one of them work for nothing.

use std::collections::HashSet;

use crate::diagnose::checksums::Streak;
use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::error;
use crate::protocol::Finding;

const FEWEST_CHECKS: usize = 5;

pub fn check(evidence: &Evidence) -> Option<Streak> {
    evidence.replica_pairs().find_map(|pair| {
        // A benchmark that repeats one batch reads no data at all.
        let batches: HashSet<_> = pair.checks.iter().filter_map(|(it, _)| it.batch).collect();
        pair.streak(FEWEST_CHECKS, |a, b| Some(a.batch? == b.batch?)).filter(|_| batches.len() > 1)
    })
}

pub fn describe(streak: Streak, evidence: &Evidence) -> Finding {
    let (rank, other, since) = (streak.rank, streak.other_rank, streak.since());
    let message = format!("Rank {rank} has read the same batches as rank {other} {since}.");
    let remedy = if evidence.splits_layers() || evidence.profile.run.stages > Some(1) {
        "Give each replica a share of its own: pass the data-parallel group's rank and size to a \
         DistributedSampler, or add that rank to the data's seed."
    } else {
        "Give each rank a share of its own: use a DistributedSampler, or add the rank to the \
         data's seed."
    };
    Finding { rank: Some(rank), step: Some(streak.first_step), ..error(message, remedy) }
}

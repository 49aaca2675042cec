//! The weights of replicas have drifted apart.

use crate::diagnose::checksums::Streak;
use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::error;
use crate::protocol::{Checksum, Finding, Real};

const FEWEST_CHECKS: usize = 2;
/// Different hardware may round differently, so sums count as equal within this share.
const TOLERANCE: f64 = 1e-6;

pub fn check(evidence: &Evidence) -> Option<Streak> {
    evidence.replica_pairs().find_map(|pair| {
        // Ranks without DDP that differ from the start may be training different models.
        let began_equal = |a: &Checksum, b: &Checksum| {
            a.weights.and(b.weights).is_some() && differ(a, b) != Some(true)
        };
        let is_meant_equal =
            pair.checks.first().is_some_and(|(a, b)| a.has_ddp || began_equal(a, b));
        pair.streak(FEWEST_CHECKS, differ).filter(|_| is_meant_equal)
    })
}

/// A difference within the tolerance may be the start of a drift, and so tells nothing.
fn differ(a: &Checksum, b: &Checksum) -> Option<bool> {
    let ([Real(one), Real(scale)], [Real(other), _]) = (a.weights?, b.weights?);
    (one == other || (one - other).abs() > TOLERANCE * scale).then_some(one != other)
}

pub fn describe(streak: Streak, evidence: &Evidence) -> Finding {
    let (rank, other, since) = (streak.rank, streak.other_rank, streak.since());
    let message = format!("The weights of rank {rank} have differed from rank {other}'s {since}.");
    let remedy = if evidence.splits_layers() || evidence.profile.run.stages > Some(1) {
        "Reduce every gradient over the data-parallel group before the update, and give every \
         replica the same updates."
    } else {
        "Call the model through DDP's wrapper, outside no_sync() for the last micro-batch, and \
         give every rank the same updates."
    };
    Finding { rank: Some(rank), step: Some(streak.first_step), ..error(message, remedy) }
}

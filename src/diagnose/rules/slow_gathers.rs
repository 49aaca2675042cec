//! Much of the step goes to gathering sharded weights.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, percent};
use crate::protocol::{Finding, Phase};

pub fn check(evidence: &Evidence) -> Option<f64> {
    evidence.periods.iter().find_map(|stages| {
        // The replica that waits least waits for the transfers alone, and not for a late peer.
        let least = stages.values().filter_map(|replicas| {
            let shares = replicas.iter().map(|replica| replica.share_over(Phase::Gather, 0.25));
            shares.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::min)
        });
        least.reduce(f64::max)
    })
}

pub fn describe(share: f64, evidence: &Evidence) -> Finding {
    let config = evidence.profile.run().config.as_ref();
    let engine = if config.is_some_and(|config| config["parallel"]["reshard"] == "layer") {
        "Set parallel.reshard = \"step\" to gather once a step, if the stage fits in memory; or \
         raise train.micro_batch."
    } else {
        "Set parallel.zero = 2 if the weights fit in memory, or raise train.global_batch."
    };
    finding(
        format!("Ranks wait for weights to be gathered for {} of the step.", percent(share)),
        evidence
            .remedy(engine, "Use a larger micro-batch, or ZeRO-2 if the weights fit in memory."),
    )
}

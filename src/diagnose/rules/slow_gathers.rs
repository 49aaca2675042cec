//! Much of the step goes to gathering sharded weights or activations.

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
    let (share, sharding) = (percent(share), evidence.profile.run.sharding.as_deref());
    // Such ranks gather activations too, or nothing but those.
    if evidence.splits_layers() || (evidence.is_python() && matches!(sharding, None | Some("DDP")))
    {
        let remedy = "See under Collectives in the Timeline view which group waits. Make that \
                      group smaller, or keep it on one host.";
        return finding(format!("Ranks wait in all-gathers for {share} of the step."), remedy);
    }
    let config = evidence.profile.run.config.as_ref();
    let engine = if config.is_some_and(|config| config["parallel"]["reshard"] == "layer") {
        "Set parallel.reshard = \"step\" to gather once a step, if the stage fits in memory; or \
         raise train.micro_batch."
    } else {
        "Set parallel.zero = 2 if the weights fit in memory, or raise train.global_batch."
    };
    let python = match evidence.profile.run.sharding.as_deref() {
        Some(sharding) if sharding.starts_with("FSDP") => {
            "Use a larger micro-batch, or keep the weights gathered after the forward pass if they \
             fit in memory."
        }
        _ => "Use a larger micro-batch, or ZeRO-2 if the weights fit in memory.",
    };
    let message = format!("Ranks wait for weights to be gathered for {share} of the step.");
    finding(message, evidence.remedy(engine, python))
}

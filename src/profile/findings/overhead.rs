//! Large parts of the step that go to something other than training.

use super::{Evidence, Rule, Usual, Verdict, percent};
use crate::profile::hooks::KINDS;
use crate::profile::rank::Rank;
use crate::profile::stats;
use crate::protocol::Phase;

pub const LARGE_BUBBLE: Rule = Rule { kind: "large_bubble", check: large_bubble };
pub const SLOW_GATHERS: Rule = Rule { kind: "slow_gathers", check: slow_gathers };
pub const WAITING_ON_DATA: Rule = Rule { kind: "waiting_on_data", check: waiting_on_data };
pub const COSTLY_HOOK: Rule = Rule { kind: "costly_hook", check: costly_hook };

fn share(rank: &Rank, phase: Phase) -> Usual {
    Usual::share_of_step(rank, |tick| tick.spent_in(&[phase]))
}

/// Idling that the schedule does not explain has another cause, and another rule.
fn large_bubble(evidence: &Evidence) -> Option<Verdict> {
    let run = evidence.profile.run();
    let (stages, micro_batches) = (u64::from(run.stages?), run.micro_batches?);
    let ideal = evidence.profile.ideal_bubble().filter(|&ideal| ideal > 0.3)?;
    let idle: Vec<_> = evidence.ranks().map(|(_, rank)| share(rank, Phase::Idle).median).collect();
    let idle = stats::ratio(idle.iter().sum(), idle.len() as f64).filter(|&idle| idle > 0.2)?;
    let enough = 4 * (stages - 1);
    Some(Verdict {
        message: format!(
            "Stages are idle for {} of the step. With {stages} stages and {micro_batches} {} the \
             schedule itself leaves {}.",
            percent(idle),
            if micro_batches == 1 { "micro-batch" } else { "micro-batches" },
            percent(ideal),
        ),
        remedy: evidence.remedy(
            format!(
                "Lower train.micro_batch or raise train.global_batch: {enough} micro-batches a \
                 replica would leave 20%. Or lower parallel.pipeline."
            ),
            "Use more micro-batches or fewer stages.",
        ),
        ..Verdict::default()
    })
}

fn slow_gathers(evidence: &Evidence) -> Option<Verdict> {
    // The replica that waits least waits for the transfers alone, and not for a late peer.
    let least = evidence.stages.values().filter_map(|replicas| {
        let shares = replicas.iter().map(|(_, rank)| share(rank, Phase::Gather));
        shares.min_by(|a, b| a.low.total_cmp(&b.low))
    });
    let gathering =
        least.max_by(|a, b| a.low.total_cmp(&b.low)).filter(|share| share.low > 0.25)?;
    let config = evidence.profile.run().config.as_ref();
    let engine = if config.is_some_and(|config| config["parallel"]["reshard"] == "layer") {
        "Set parallel.reshard = \"step\" to gather once a step, if the stage fits in memory; or \
         raise train.micro_batch."
    } else {
        "Set parallel.zero = 2 if the weights fit in memory, or raise train.global_batch."
    };
    Some(Verdict {
        message: format!(
            "Ranks wait for weights to be gathered for {} of the step.",
            percent(gathering.median)
        ),
        remedy: evidence
            .remedy(engine, "Use a larger micro-batch, or ZeRO-2 if the weights fit in memory."),
        ..Verdict::default()
    })
}

fn waiting_on_data(evidence: &Evidence) -> Option<Verdict> {
    let shares = evidence.ranks().map(|(id, rank)| (id, share(rank, Phase::Data)));
    let (id, data) = shares.max_by(|a, b| a.1.low.total_cmp(&b.1.low)).filter(|s| s.1.low > 0.2)?;
    Some(Verdict {
        rank: Some(id),
        message: format!("Rank {id} waits for its data for {} of the step.", percent(data.median)),
        remedy: evidence.remedy(
            "Put data.path on a local disk or tokenise it beforehand; in a data source of your \
             own, prepare batches on another thread.",
            "Raise the DataLoader's num_workers, or prepare the samples beforehand.",
        ),
        ..Verdict::default()
    })
}

fn costly_hook(evidence: &Evidence) -> Option<Verdict> {
    let of_kind = |(place, kind): (usize, &str)| {
        let cost = |(_, rank)| Usual::share_of_step(rank, |t| t.hook_ns[place].unwrap_or(0) as f64);
        let worst = evidence.ranks().map(cost).max_by(|a, b| a.low.total_cmp(&b.low))?;
        Some((kind.to_owned(), worst))
    };
    let costs = KINDS.into_iter().enumerate().filter_map(of_kind);
    let (kind, cost) =
        costs.max_by(|a, b| a.1.low.total_cmp(&b.1.low)).filter(|c| c.1.low > 0.1)?;
    let detach = format!(
        "Detach them where they are not needed: `d` on a module, or `dstop ctl NAME detach {kind} \
         PATTERN`."
    );
    Some(Verdict {
        message: format!("The {kind} hooks take {} of the step.", percent(cost.median)),
        remedy: evidence
            .remedy(format!("{detach} profile.hooks sets those a run starts with."), &detach),
        ..Verdict::default()
    })
}

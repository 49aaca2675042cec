//! Large parts of the step that go to something other than training.

use super::{Evidence, FEWEST_STEPS, Replica, Rule, Verdict, percent};
use crate::profile::hooks::KINDS;
use crate::profile::stats::{self, Estimate};
use crate::protocol::Phase;

pub const LARGE_BUBBLE: Rule = Rule { kind: "large_bubble", check: large_bubble };
pub const SLOW_GATHERS: Rule = Rule { kind: "slow_gathers", check: slow_gathers };
pub const WAITING_ON_DATA: Rule = Rule { kind: "waiting_on_data", check: waiting_on_data };
pub const COSTLY_HOOK: Rule = Rule { kind: "costly_hook", check: costly_hook };

/// How many standard errors a share must be over its limit. It takes about four slow steps.
const CONFIDENCE: f64 = 2.0;

/// The phase's share of the total time, if that is over the limit and has not stopped being so.
fn share_over(replica: Replica, phase: Phase, limit: f64) -> Option<f64> {
    let period = replica.period;
    let over = period.excess(phase, limit).exceeds(0.0, CONFIDENCE)
        && period.newer_half().share(phase) > limit;
    over.then(|| period.share(phase))
}

/// Idling that the schedule does not explain has another cause, and another rule.
fn large_bubble(evidence: &Evidence) -> Option<Verdict> {
    let run = evidence.profile.run();
    let (stages, micro_batches) = (u64::from(run.stages?), run.micro_batches?);
    let ideal = evidence.profile.ideal_bubble().filter(|&ideal| ideal > 0.3)?;
    let idle: Vec<_> = evidence.ranks().map(|rank| rank.period.share(Phase::Idle)).collect();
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
        let shares = replicas.iter().map(|&replica| share_over(replica, Phase::Gather, 0.25));
        shares.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::min)
    });
    let gathering = least.reduce(f64::max)?;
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
            percent(gathering)
        ),
        remedy: evidence
            .remedy(engine, "Use a larger micro-batch, or ZeRO-2 if the weights fit in memory."),
        ..Verdict::default()
    })
}

fn waiting_on_data(evidence: &Evidence) -> Option<Verdict> {
    let waits = |rank: Replica| Some((rank.id, share_over(rank, Phase::Data, 0.2)?));
    let (id, data) = evidence.ranks().filter_map(waits).max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Verdict {
        rank: Some(id),
        message: format!("Rank {id} waits for its data for {} of the step.", percent(data)),
        remedy: evidence.remedy(
            "Put data.path on a local disk or tokenise it beforehand; in a data source of your \
             own, prepare batches on another thread.",
            "Raise the DataLoader's num_workers, or prepare the samples beforehand.",
        ),
        ..Verdict::default()
    })
}

fn costly_hook(evidence: &Evidence) -> Option<Verdict> {
    let share = |replica: Replica, place: usize| {
        let samples = replica.rank.window.current();
        let enough = samples.len() as u64 >= FEWEST_STEPS;
        let cost = Estimate::of_ratio(samples.map(|t| (t.hook_ns[place].unwrap_or(0) as f64, 1.0)));
        let step_ns = replica.rank.recent().step_ns().filter(|_| enough)?;
        cost.exceeds(0.1 * step_ns, CONFIDENCE).then_some((KINDS[place], cost.mean / step_ns))
    };
    let of_rank = |replica| (0..KINDS.len()).filter_map(move |place| share(replica, place));
    let (kind, cost) = evidence.ranks().flat_map(of_rank).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let detach = format!(
        "Detach them where they are not needed: `d` on a module, or `dstop ctl NAME detach {kind} \
         PATTERN`."
    );
    Some(Verdict {
        message: format!("The {kind} hooks take {} of the step.", percent(cost)),
        remedy: evidence
            .remedy(format!("{detach} profile.hooks sets those a run starts with."), &detach),
        ..Verdict::default()
    })
}

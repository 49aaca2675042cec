//! One kind of user hook takes much of the step.

use crate::diagnose::evidence::{CONFIDENCE, Evidence, FEWEST_STEPS, Replica};
use crate::diagnose::wording::{finding, percent};
use crate::profile::stats::Estimate;
use crate::protocol::Finding;

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(&'a str, f64)> {
    let share = |replica: Replica, kind: &'a str| {
        let costs =
            replica.rank.window.current().map(|tick| tick.hook_ns.iter().find(|it| *it.0 == *kind));
        let costs: Vec<_> =
            costs.map(|cost| (cost.map_or(0.0, |&(_, ns)| ns as f64), 1.0)).collect();
        let (enough, cost) =
            (costs.len() as u64 >= FEWEST_STEPS, Estimate::of_ratio(costs.iter().copied()));
        let step_ns = replica.rank.recent().step_ns().filter(|_| enough)?;
        cost.exceeds(0.1 * step_ns, CONFIDENCE).then_some((kind, cost.mean / step_ns))
    };
    let of_rank = |replica: Replica<'a>| {
        replica.rank.inventory.kinds.iter().filter_map(move |kind| share(replica, kind))
    };
    // The costs do not depend on the period, and the longest has every rank that any other has.
    let replicas = evidence.periods.last()?.values().flatten().copied();
    replicas.flat_map(of_rank).max_by(|a, b| a.1.total_cmp(&b.1))
}

pub fn describe((kind, share): (&str, f64), evidence: &Evidence) -> Finding {
    let python = format!(
        "Detach them where they are not needed: `d` on a module, or `dstop ctl NAME detach {kind} \
         PATTERN`."
    );
    let engine = format!("{python} profile.hooks sets those a run starts with.");
    let message = format!("The {kind} hooks take {} of the step.", percent(share));
    finding(message, evidence.remedy(engine, &python))
}

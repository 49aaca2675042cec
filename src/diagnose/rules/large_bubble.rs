//! A pipeline whose schedule leaves its stages idle. Other rules cover other causes of idling.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, percent};
use crate::profile::stats;
use crate::protocol::{Finding, Phase};

/// The idle share as measured and by the schedule, the stages and the micro-batches.
type Bubble = (f64, f64, u32, u32);

pub fn check(evidence: &Evidence) -> Option<Bubble> {
    let ideal = evidence.profile.ideal_bubble().filter(|&ideal| ideal > 0.3)?;
    let idle = evidence.periods.iter().find_map(|stages| {
        let idle = stages.values().flatten().map(|rank| rank.period.share(Phase::Idle));
        stats::ratio(idle.clone().sum(), idle.count() as f64).filter(|&idle| idle > 0.2)
    })?;
    let run = &evidence.profile.run;
    Some((idle, ideal, run.stages?, run.micro_batches?))
}

pub fn describe((idle, ideal, stages, micro_batches): Bubble, evidence: &Evidence) -> Finding {
    let (idle, ideal, enough) = (percent(idle), percent(ideal), 4 * u64::from(stages - 1));
    let unit = if micro_batches == 1 { "micro-batch" } else { "micro-batches" };
    // The formula does not hold for the interleaved schedules that a Python job may use.
    let schedule = if evidence.is_python() { "GPipe's or 1F1B's schedule" } else { "the schedule" };
    let message = format!(
        "Stages are idle for {idle} of the step. With {stages} stages and {micro_batches} {unit} \
         {schedule} itself leaves {ideal}."
    );
    let engine = format!(
        "Lower train.micro_batch or raise train.global_batch: {enough} micro-batches a replica \
         would leave 20%. Or lower parallel.pipeline."
    );
    let python = format!(
        "Give the schedule more micro-batches: {enough} would leave 20%. Or use fewer stages, or \
         an interleaved schedule."
    );
    finding(message, evidence.remedy(engine, &python))
}

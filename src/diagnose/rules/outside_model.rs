//! Much of the step is spent outside the model and the loader, on lines that can be named.

use crate::diagnose::evidence::{Evidence, Replica};
use crate::diagnose::wording::{finding, hot_line, percent};
use crate::profile::stats;
use crate::protocol::{Fact, Finding, HotLine, Phase};
use crate::units::duration;

const LIMIT: f64 = 0.3;
/// Below this time per step, a tiny model makes even a plain loop look slow.
const LEAST_NS: f64 = 5e6;
const LINES_NAMED: usize = 3;
/// Time in a pipeline's schedule is spent on other stages, and is no work that the job could move.
const SCHEDULES: [&str; 2] = ["/torch/distributed/pipelining/", "/deepspeed/runtime/pipe/"];

/// The rank, the share of its step, and the lines with their time per step.
type Symptom = (u32, f64, Vec<HotLine>);

pub fn check(evidence: &Evidence) -> Option<Symptom> {
    evidence.periods.iter().find_map(|stages| {
        let found = stages.values().flatten().filter_map(|replica| {
            replica.share_over(Phase::Other, LIMIT)?;
            let other_ns =
                replica.period.per_step(&[Phase::Other]).mean - overhead_ns(evidence, replica);
            let share =
                Some(other_ns / replica.period.step_ns()?).filter(|&share| share > LIMIT)?;
            let mut lines = evidence.hot_lines(replica.id, Phase::Other);
            lines.retain(|line| !SCHEDULES.iter().any(|it| line.innermost.file.contains(it)));
            lines.truncate(LINES_NAMED);
            // Samples are few at first, and the phase's own time is exact.
            lines.iter_mut().for_each(|line| line.time_ns = line.time_ns.min(other_ns as u64));
            // Waits for other ranks or for the GPU are `other` too, but have no lines.
            let explained_ns: f64 = lines.iter().map(|line| line.time_ns as f64).sum();
            let is_steady = !is_in_few_steps(evidence, replica.id, lines.first()?);
            (other_ns > LEAST_NS && explained_ns > other_ns / 2.0 && is_steady)
                .then_some((replica.id, share, lines))
        });
        found.max_by(|a, b| a.1.total_cmp(&b.1))
    })
}

/// The agent's own time per step, which is a part of `other` but none of the job's doing.
fn overhead_ns(evidence: &Evidence, replica: &Replica) -> f64 {
    let steps = evidence.profile.series.steps.iter().rev().take(replica.period.steps() as usize);
    stats::mean(steps.filter_map(|step| Some(step.overhead_ns? as f64)))
        .map_or(0.0, |it| it.mean as f64)
}

/// Whether the line's time comes in slow steps that are far apart, which have a rule of their own.
fn is_in_few_steps(evidence: &Evidence, rank: u32, line: &HotLine) -> bool {
    evidence.facts_of(rank).any(|fact| {
        let Fact::SlowSteps { steps, usual_ns } = fact else { return false };
        let has_line = |it: &HotLine| it.source == line.source;
        let slow: Vec<_> =
            steps.iter().filter(|it| it.line.as_ref().is_some_and(has_line)).collect();
        let are_apart = slow.windows(2).all(|it| it[1].step.saturating_sub(it[0].step) > 1);
        slow.len() > 1 && are_apart && line.time_ns > usual_ns / 2
    })
}

pub fn describe((rank, share, lines): Symptom, _: &Evidence) -> Finding {
    let notable = lines.iter().filter(|line| line.time_ns >= lines[0].time_ns / 10);
    let named: Vec<_> =
        notable.map(|it| format!("about {} in {}", duration(it.time_ns), hot_line(it))).collect();
    let message = format!(
        "Rank {rank} spends {} of the step outside the model and any DataLoader: {}.",
        percent(share),
        named.join("; ")
    );
    let remedy = "Do that work less often or on another thread; if it reads data, use a \
                  DataLoader with workers.";
    Finding { rank: Some(rank), ..finding(message, remedy) }.at(Some(&lines[0].source))
}

//! Some steps take far longer than the others, again and again, for one cause.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, hot_line, percent};
use crate::profile::stats;
use crate::protocol::{Fact, Finding, Phase, SlowStep, Source};
use crate::units::duration;

/// Slow steps with one cause outside the model are no chance from this many on. Inside it a busy
/// machine looks alike, so there they must also have a period.
const FEWEST: usize = 3;
const FEWEST_BY_PERIOD: usize = 4;
const LEAST_SHARE: f64 = 0.1;
const LEAST_EXTRA_NS: u64 = 50_000_000;

pub struct Symptom {
    rank: u32,
    usual_ns: u64,
    steps: Vec<SlowStep>,
    gap: u64,
    is_periodic: bool,
    share: f64,
}

#[derive(PartialEq)]
enum Cause<'a> {
    Garbage,
    Line(&'a str, u32, Phase),
    Unknown,
}

fn cause(step: &SlowStep) -> Cause<'_> {
    match &step.line {
        _ if step.garbage_ns > step.extra_ns / 2 => Cause::Garbage,
        Some(it) if it.time_ns > step.extra_ns / 2 => {
            Cause::Line(&it.source.file, it.source.line, it.phase)
        }
        _ => Cause::Unknown,
    }
}

pub fn check(evidence: &Evidence) -> Option<Symptom> {
    let reported = evidence.facts.iter().filter_map(|&(rank, fact)| match fact {
        Fact::SlowSteps { usual_ns, steps } => judge(evidence, rank, *usual_ns, steps),
        _ => None,
    });
    reported.chain(of_engine(evidence)).max_by(|a, b| a.share.total_cmp(&b.share))
}

/// The engine runs no Python whose lines could be sampled, so only its steps' times tell. With
/// several ranks, those do not say which rank was slow.
fn of_engine(evidence: &Evidence) -> Option<Symptom> {
    let (&rank, first) =
        evidence.profile.ranks.first_key_value().filter(|it| it.1.hello.world == 1)?;
    let steps =
        evidence.profile.series.steps.iter().filter(|_| first.hello.source == Source::Engine);
    let usual_ns = stats::median(steps.clone().map(|step| step.time_ns as f64))? as u64;
    let extras = steps.map(|step| (step.step, step.time_ns.saturating_sub(usual_ns)));
    let slow = extras.filter(|&(_, extra_ns)| extra_ns > usual_ns.max(LEAST_EXTRA_NS));
    let slow = slow.map(|(step, extra_ns)| SlowStep { step, extra_ns, garbage_ns: 0, line: None });
    let slow: Vec<_> = slow.collect();
    judge(evidence, rank, usual_ns, &slow[slow.len().saturating_sub(16)..])
}

fn judge(evidence: &Evidence, rank: u32, usual_ns: u64, slow: &[SlowStep]) -> Option<Symptom> {
    let alike = |one| slow.iter().filter(move |other| cause(other) == cause(one));
    let time_of = |one| alike(one).map(|it| it.extra_ns as f64).sum::<f64>();
    let worst = slow.iter().max_by(|a, b| time_of(a).total_cmp(&time_of(b)))?;
    let steps: Vec<_> = alike(worst).cloned().collect();
    let gaps: Vec<_> = steps.windows(2).map(|it| it[1].step.saturating_sub(it[0].step)).collect();
    let gap = stats::median(gaps.iter().map(|&gap| gap as f64))? as u64;
    let on_period = gaps.iter().filter(|&&it| it.abs_diff(gap) <= gap / 20).count();
    let is_periodic = steps.len() >= FEWEST_BY_PERIOD && 4 * on_period >= 3 * gaps.len();
    let state = evidence.profile.ranks.get(&rank)?;
    let mut periods = evidence.periods.iter().flat_map(|stages| stages.values().flatten());
    let waits_on_data =
        periods.any(|it| it.id == rank && it.share_over(Phase::Data, 0.2).is_some());
    let is_no_chance = match cause(worst) {
        // A loader that holds up much of the time has a rule of its own.
        Cause::Line(.., Phase::Data) | Cause::Unknown if waits_on_data => false,
        Cause::Garbage | Cause::Line(.., Phase::Other | Phase::Data) => steps.len() >= FEWEST,
        _ => is_periodic,
    };
    let span = state.step.saturating_sub(steps[0].step).max(gap.saturating_mul(steps.len() as u64));
    let share = time_of(worst) / (time_of(worst) + span as f64 * usual_ns as f64);
    let symptom = Symptom { rank, usual_ns, steps, gap, is_periodic, share };
    (is_no_chance && gap > 1 && share > LEAST_SHARE).then_some(symptom)
}

pub fn describe(symptom: Symptom, evidence: &Evidence) -> Finding {
    let Symptom { rank, usual_ns, steps, gap, is_periodic, share } = symptom;
    let extra_ns = stats::median(steps.iter().map(|it| it.extra_ns as f64)).unwrap_or(0.0) as u64;
    let when = if is_periodic {
        format!("One step in every {gap}")
    } else {
        format!("About one step in {gap}")
    };
    let last = &steps[steps.len() - 1];
    let line = last.line.as_ref().filter(|_| matches!(cause(last), Cause::Line(..)));
    let (cause, remedy) = match line {
        Some(line) => (
            format!(", in {}", hot_line(line)),
            "Do that work less often, or on another thread.".into(),
        ),
        None if cause(last) == Cause::Garbage => (
            ", in Python's garbage collection".into(),
            "Call gc.freeze() once the data is loaded, or keep fewer Python objects.".into(),
        ),
        None => (
            String::new(),
            evidence.remedy(
                "See which phase grows in `dstop ctl NAME trace`.",
                "Trace such a step: `dstop ctl NAME trace`.",
            ),
        ),
    };
    let (extra, usual, share) = (duration(extra_ns), duration(usual_ns), percent(share));
    let message = format!(
        "{when} takes {extra} longer than the usual {usual}{cause}. That is {share} of rank {rank}'s time."
    );
    let finding =
        Finding { rank: Some(rank), step: Some(steps[0].step), ..finding(message, remedy) };
    finding.at(line.map(|line| &line.source))
}

//! Ranks or stages that compute for longer than the others, who must wait for them.

use super::{Evidence, Replica, Rule, Verdict};
use crate::profile::rank::Rank;
use crate::profile::stats::{self, Estimate};
use crate::protocol::{Phase, Source};
use crate::units;

pub const STRAGGLER: Rule = Rule { kind: "straggler", check: straggler };
pub const UNBALANCED_STAGES: Rule = Rule { kind: "unbalanced_stages", check: unbalanced_stages };

/// How many standard errors a gap must be over its limit. It takes about seven slow steps.
const CONFIDENCE: f64 = 2.5;

/// The time that a rank computes for in a step.
#[derive(Clone, Copy)]
struct Computing {
    whole_period: Estimate,
    newer_half: f64,
}

fn straggler(evidence: &Evidence) -> Option<Verdict> {
    let slowest_of_stage = |replicas: &Vec<Replica>| {
        let mut times: Vec<_> = replicas.iter().map(Computing::of).collect();
        let place =
            (0..times.len()).max_by(|&a, &b| times[a].mean().total_cmp(&times[b].mean()))?;
        let (slow, replica) = (times.remove(place), &replicas[place]);
        let others = Computing::typical(&times)?;
        holds_up(replica, slow, others, 1.25).then_some((replica.id, slow.mean(), others.mean()))
    };
    let stragglers = evidence.stages.values().filter_map(slowest_of_stage);
    let (id, slow, others) = stragglers.max_by(|a, b| (a.1 - a.2).total_cmp(&(b.1 - b.2)))?;
    let hello = evidence.profile.hello(id)?;
    Some(Verdict {
        rank: Some(id),
        message: format!(
            "Rank {id} (pid {} on {}) computes for {} a step, {:.1} times the {} of the other \
             replicas, which wait for it.",
            hello.pid,
            hello.host,
            units::duration(slow as u64),
            slow / others,
            units::duration(others as u64),
        ),
        remedy: evidence.remedy(
            "Look for another process on its device, or throttling. If ranks share cores, lower \
             train.threads.",
            "Look for another process on its device, throttling, or longer samples on that rank.",
        ),
        ..Verdict::default()
    })
}

fn unbalanced_stages(evidence: &Evidence) -> Option<Verdict> {
    // The quickest replica speaks for its stage, so that a straggler is not reported twice.
    let quickest = evidence.stages.iter().filter_map(|(&stage, replicas)| {
        let times = replicas.iter().map(|replica| (stage, replica, Computing::of(replica)));
        times.min_by(|a, b| a.2.mean().total_cmp(&b.2.mean()))
    });
    let mut stages: Vec<_> = quickest.collect();
    stages.sort_by(|a, b| a.2.mean().total_cmp(&b.2.mean()));
    let (&(light_stage, _, light), &(stage, replica, heavy)) = (stages.first()?, stages.last()?);
    if !holds_up(replica, heavy, light, 1.5) {
        return None;
    }
    let mut message = format!(
        "Stage {stage} computes for {} a step, {:.1} times the {} of stage {light_stage}.",
        units::duration(heavy.mean() as u64),
        heavy.mean() / light.mean(),
        units::duration(light.mean() as u64),
    );
    let costliest = costliest_layer(replica.rank);
    if let Some((path, time_ns)) = costliest {
        message += &format!(" Its costliest layer is {path}, at {}.", units::duration(time_ns));
    }
    Some(Verdict {
        module: costliest.map(|(path, _)| path.to_owned()),
        rank: None,
        message,
        remedy: evidence.remedy(
            format!(
                "Give stage {stage} fewer layers with parallel.split, which lists the first layer \
                 of each later stage."
            ),
            "Move layers from the slow stage to the others.",
        ),
    })
}

impl Computing {
    /// In a Python job, the backward pass also holds the wait for the slowest rank's gradients.
    fn of(replica: &Replica) -> Self {
        let phases: &[Phase] = match replica.rank.hello.source {
            Source::Engine => &[Phase::Forward, Phase::Backward, Phase::Recompute],
            Source::Python => &[Phase::Forward],
        };
        Self {
            whole_period: replica.period.per_step(phases),
            newer_half: replica.period.newer_half().per_step(phases).mean,
        }
    }

    fn typical(ranks: &[Self]) -> Option<Self> {
        let median = |figure: fn(&Self) -> f64| stats::median(ranks.iter().map(figure));
        let (mean, error) = (median(Self::mean)?, median(|rank| rank.whole_period.error)?);
        let newer_half = median(|rank| rank.newer_half)?;
        Some(Self { whole_period: Estimate { mean, error }, newer_half })
    }

    fn mean(&self) -> f64 {
        self.whole_period.mean
    }
}

/// It is slower by this factor, has not stopped being so, and costs a part of the step that matters.
fn holds_up(replica: &Replica, slow: Computing, others: Computing, factor: f64) -> bool {
    let error = slow.whole_period.error.hypot(factor * others.whole_period.error);
    others.mean() > 0.0
        && Estimate { mean: slow.mean(), error }.exceeds(factor * others.mean(), CONFIDENCE)
        && slow.newer_half > factor * others.newer_half
        && replica.period.step_ns().is_some_and(|step| slow.mean() - others.mean() > 0.1 * step)
}

fn costliest_layer(rank: &Rank) -> Option<(&str, u64)> {
    let modules = rank.window.timed.iter().map(|&index| &rank.tree.modules[index as usize]);
    let timed = modules.zip(rank.window.mean_times(rank.window.ticks.back()?.work));
    // A list of layers is no layer itself, even if all of it lies on one stage.
    let is_list = |path: &str| rank.tree.find(&format!("{path}.0")).is_some();
    timed
        .filter(|(module, _)| module.stages == [rank.hello.stage] && !is_list(&module.path))
        .map(|(module, time)| (module.path.as_str(), time.total()))
        .max_by_key(|&(_, time_ns)| time_ns)
}

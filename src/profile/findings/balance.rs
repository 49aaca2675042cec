//! Ranks or stages that compute for longer than the others, who must wait for them.

use super::{Evidence, Rule, Usual, Verdict};
use crate::profile::rank::Rank;
use crate::protocol::{Phase, Source};
use crate::units;

pub const STRAGGLER: Rule = Rule { kind: "straggler", check: straggler };
pub const UNBALANCED_STAGES: Rule = Rule { kind: "unbalanced_stages", check: unbalanced_stages };

fn straggler(evidence: &Evidence) -> Option<Verdict> {
    let slowest_of_stage = |replicas: &Vec<(u32, &Rank)>| {
        let mut times: Vec<_> = replicas.iter().map(|(_, rank)| computing(rank)).collect();
        let place = (0..times.len()).max_by(|&a, &b| times[a].low.total_cmp(&times[b].low))?;
        let (slow, (id, rank)) = (times.remove(place), replicas[place]);
        let others = Usual::among(&times);
        holds_up(rank, slow, others, 1.25).then_some((id, slow.median, others.median))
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
        let times = replicas.iter().map(|&(_, rank)| (stage, rank, computing(rank)));
        times.min_by(|a, b| a.2.median.total_cmp(&b.2.median))
    });
    let mut stages: Vec<_> = quickest.collect();
    stages.sort_by(|a, b| a.2.median.total_cmp(&b.2.median));
    let (&(light_stage, _, light), &(stage, rank, heavy)) = (stages.first()?, stages.last()?);
    if !holds_up(rank, heavy, light, 1.5) {
        return None;
    }
    let mut message = format!(
        "Stage {stage} computes for {} a step, {:.1} times the {} of stage {light_stage}.",
        units::duration(heavy.median as u64),
        heavy.median / light.median,
        units::duration(light.median as u64),
    );
    let costliest = costliest_layer(rank);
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

/// In a Python job, the backward pass also holds the wait for the slowest rank's gradients.
fn computing(rank: &Rank) -> Usual {
    let phases: &[Phase] = match rank.hello.source {
        Source::Engine => &[Phase::Forward, Phase::Backward, Phase::Recompute],
        Source::Python => &[Phase::Forward],
    };
    Usual::of(rank, |tick| tick.spent_in(phases))
}

/// Its quick steps are slower than the others' slow ones, by a part of the step that matters.
fn holds_up(rank: &Rank, slow: Usual, others: Usual, factor: f64) -> bool {
    let step_ns = Usual::of(rank, |tick| tick.time_ns as f64).median;
    others.median > 0.0
        && slow.low > factor * others.high
        && slow.median - others.median > 0.1 * step_ns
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

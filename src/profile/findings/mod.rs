//! Rules that draw findings from the figures. They judge by total time, and ask that a symptom
//! stand out from the noise, so that a busy machine or one slow step raises nothing.

mod balance;
mod loss;
mod overhead;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::Profile;
use super::rank::Rank;
use super::timings::Period;
use crate::protocol::{Finding, Source};

/// Less than this says too little about a run.
const FEWEST_STEPS: u64 = 8;
const SHORTEST_NS: f64 = 5e8;
/// Each rule tries the latest steps that reach each count, and the time, in turn. A short period
/// shows a new symptom soon, and a long one shows a symptom that comes rarely.
const PERIOD_STEPS: [u64; 5] = [32, 128, 512, 2048, u64::MAX];
const PERIOD_NS: u64 = 3_000_000_000;

struct Rule {
    kind: &'static str,
    check: fn(&Evidence) -> Option<Verdict>,
}

const RULES: [Rule; 7] = [
    loss::SPIKE,
    balance::STRAGGLER,
    balance::UNBALANCED_STAGES,
    overhead::LARGE_BUBBLE,
    overhead::SLOW_GATHERS,
    overhead::WAITING_ON_DATA,
    overhead::COSTLY_HOOK,
];

#[derive(Default)]
struct Verdict {
    module: Option<String>,
    rank: Option<u32>,
    message: String,
    remedy: String,
}

struct Evidence<'a> {
    profile: &'a Profile,
    /// The ranks that have taken enough steps, by stage.
    stages: BTreeMap<u32, Vec<Replica<'a>>>,
}

/// A rank, with the steps that are judged.
#[derive(Clone, Copy)]
struct Replica<'a> {
    id: u32,
    rank: &'a Rank,
    period: Period<'a>,
}

pub fn draw(profile: &Profile) -> Vec<Finding> {
    let mut periods = Vec::from(PERIOD_STEPS.map(|steps| Evidence::over(profile, steps)));
    periods.dedup_by_key(|evidence| evidence.ranks().map(|rank| rank.period.steps()).max());
    let apply = |rule: &Rule| {
        let Verdict { module, rank, message, remedy } = periods.iter().find_map(rule.check)?;
        Some(Finding { kind: rule.kind.into(), module, rank, message, remedy: Some(remedy) })
    };
    RULES.iter().filter_map(apply).collect()
}

impl<'a> Evidence<'a> {
    fn over(profile: &'a Profile, steps: u64) -> Self {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for (&id, rank) in &profile.ranks {
            let period = rank.timings.latest(steps, PERIOD_NS);
            if period.steps() >= FEWEST_STEPS && period.time_ns() >= SHORTEST_NS {
                stages.entry(rank.hello.stage).or_default().push(Replica { id, rank, period });
            }
        }
        Self { profile, stages }
    }

    fn ranks(&self) -> impl Iterator<Item = Replica<'a>> {
        self.stages.values().flatten().copied()
    }

    /// A Python job has no train.toml to change.
    fn remedy(&self, engine: impl Into<String>, python: &str) -> String {
        match self.profile.first_rank().map(|rank| rank.hello.source) {
            Some(Source::Python) => python.into(),
            _ => engine.into(),
        }
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

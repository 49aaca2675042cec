//! Rules that draw findings from the figures. Each asks that its symptom hold in nearly all recent
//! samples, so that a busy machine or one slow step raises nothing.

mod balance;
mod loss;
mod overhead;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::rank::Rank;
use super::window::Tick;
use super::{Profile, stats};
use crate::protocol::{Finding, Source};

/// Fewer samples than this say too little about what is usual.
const ENOUGH_SAMPLES: usize = 8;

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
    /// The ranks that have enough samples, by stage.
    stages: BTreeMap<u32, Vec<(u32, &'a Rank)>>,
}

pub fn draw(profile: &Profile) -> Vec<Finding> {
    let mut evidence = Evidence { profile, stages: BTreeMap::new() };
    for (&id, rank) in &profile.ranks {
        if rank.window.ticks.len() >= ENOUGH_SAMPLES {
            evidence.stages.entry(rank.hello.stage).or_default().push((id, rank));
        }
    }
    let apply = |rule: &Rule| {
        let Verdict { module, rank, message, remedy } = (rule.check)(&evidence)?;
        Some(Finding { kind: rule.kind.into(), module, rank, message, remedy: Some(remedy) })
    };
    RULES.iter().filter_map(apply).collect()
}

impl Evidence<'_> {
    fn ranks(&self) -> impl Iterator<Item = (u32, &Rank)> {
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

/// Where a figure lies in a rank's recent samples.
#[derive(Clone, Copy, Default)]
struct Usual {
    /// Nine in ten samples are above it.
    low: f64,
    median: f64,
    /// Three in four are below it.
    high: f64,
}

impl Usual {
    fn of(rank: &Rank, figure: impl Fn(&Tick) -> f64) -> Self {
        let at = |fraction| stats::quantile(rank.window.ticks.iter().map(&figure), fraction);
        let [low, median, high] = [0.1, 0.5, 0.75].map(|fraction| at(fraction).unwrap_or(0.0));
        Self { low, median, high }
    }

    fn share_of_step(rank: &Rank, part: impl Fn(&Tick) -> f64) -> Self {
        Self::of(rank, |tick| stats::ratio(part(tick), tick.time_ns as f64).unwrap_or(0.0))
    }

    /// That of the typical one among several ranks.
    fn among(ranks: &[Self]) -> Self {
        let middle = |part: fn(&Self) -> f64| stats::median(ranks.iter().map(part)).unwrap_or(0.0);
        Self { low: middle(|u| u.low), median: middle(|u| u.median), high: middle(|u| u.high) }
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

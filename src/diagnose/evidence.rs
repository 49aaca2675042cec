//! The evidence that rules judge by. Rules about time use totals, and require a symptom to stand
//! out from the noise, so that a busy machine or one slow step raises nothing.

use std::collections::BTreeMap;

use super::checksums::ReplicaPair;
use crate::profile::{Period, Profile, Rank};
use crate::protocol::{Checksum, Fact, HotLine, Phase, Source};

/// Fewer steps than this say too little about a run.
pub const FEWEST_STEPS: u64 = 8;
const SHORTEST_NS: f64 = 5e8;
/// The periods that a rule tries in turn: the latest steps that reach each count and `PERIOD_NS`. A
/// short period shows a new symptom soon, and a long one shows a symptom that comes rarely.
const PERIOD_STEPS: [u64; 5] = [32, 128, 512, 2048, u64::MAX];
const PERIOD_NS: u64 = 3_000_000_000;
/// How many standard errors a share must be over its limit. Reaching this takes about 4 slow steps.
pub const CONFIDENCE: f64 = 2.0;

pub struct Evidence<'a> {
    pub profile: &'a Profile,
    /// The facts, each with the rank that sent it, earliest first.
    pub facts: Vec<(u32, &'a Fact)>,
    /// The periods to judge, shortest first.
    pub periods: Vec<Stages<'a>>,
}

/// The ranks that have taken enough steps, by stage.
pub type Stages<'a> = BTreeMap<u32, Vec<Replica<'a>>>;

/// A rank, with the steps that are judged.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub id: u32,
    pub rank: &'a Rank,
    pub period: Period<'a>,
}

impl<'a> Evidence<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut periods = Vec::from(PERIOD_STEPS.map(|steps| {
            let mut stages = Stages::new();
            for (&id, rank) in &profile.ranks {
                let period = rank.timings.latest(steps, PERIOD_NS);
                if period.steps() >= FEWEST_STEPS && period.time_ns() >= SHORTEST_NS {
                    stages.entry(rank.hello.coords.pipeline).or_default().push(Replica {
                        id,
                        rank,
                        period,
                    });
                }
            }
            stages
        }));
        periods.dedup_by_key(|stages| stages.values().flatten().map(|it| it.period.steps()).max());
        Self { profile, facts: profile.facts(), periods }
    }

    pub fn facts_of(&self, rank: u32) -> impl Iterator<Item = &'a Fact> {
        self.facts.iter().filter(move |it| it.0 == rank).map(|it| it.1)
    }

    /// The bytes that the host has left.
    pub fn free_memory(&self) -> Option<u64> {
        self.facts.iter().find_map(|(_, fact)| fact.try_as_free_memory_ref().copied())
    }

    /// The lines that take a rank's time in a phase, with their time per step, longest first.
    pub fn hot_lines(&self, rank: u32, phase: Phase) -> Vec<HotLine> {
        self.profile.hot_lines(rank).into_iter().filter(|line| line.phase == phase).collect()
    }

    /// Pairs each rank with the first of its replicas on this host.
    pub fn replica_pairs(&self) -> impl Iterator<Item = ReplicaPair<'a>> {
        let mut firsts = BTreeMap::new();
        self.profile.ranks.iter().filter_map(move |(&rank, own)| {
            // Ranks that hold different parts of the model are no replicas, whatever they say.
            let group = (own.checksums.last()?.first_replica?, own.hello.coords.work());
            let &mut (other_rank, other) = firsts.entry(group).or_insert((rank, own));
            let twin =
                |it: &'a Checksum| Some((it, other.checksums.iter().find(|o| o.step == it.step)?));
            let checks = own.checksums.iter().filter_map(twin).collect();
            (other_rank != rank).then_some(ReplicaPair { rank, other_rank, checks })
        })
    }

    pub fn is_python(&self) -> bool {
        self.profile.ranks.values().next().is_some_and(|it| it.hello.source == Source::Python)
    }

    /// Whether layers or sequences are split over ranks, which then exchange activations.
    pub fn splits_layers(&self) -> bool {
        self.profile.run.tensor.max(self.profile.run.context) > Some(1)
    }

    /// In a sharded Python job, the backward pass may also hold the wait for the slowest rank.
    pub fn is_backward_free_of_waits(&self) -> bool {
        let run = &self.profile.run;
        match run.sharding.as_deref() {
            _ if !self.is_python() => true,
            Some(sharding) => sharding == "DDP",
            None => run.stages > Some(1) && run.replicas == Some(1) && !self.splits_layers(),
        }
    }

    /// Picks the remedy for this kind of run, since a Python job has no train.toml to change.
    pub fn remedy(&self, engine: impl Into<String>, python: &str) -> String {
        if self.is_python() { python.into() } else { engine.into() }
    }
}

impl Replica<'_> {
    /// The phase's share of the total time, if that is over the limit and has not stopped being so.
    pub fn share_over(&self, phase: Phase, limit: f64) -> Option<f64> {
        let over = self.period.excess(phase, limit).exceeds(0.0, CONFIDENCE)
            && self.period.newer_half().share(phase) > limit;
        over.then(|| self.period.share(phase))
    }
}

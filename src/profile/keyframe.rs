//! A run so far, in the types that recordings and snapshots store anyway. It stands in for the
//! events that a recording has dropped, and leaves the reducer free to change.

use serde::{Deserialize, Serialize};

use super::rank::{Rank, user_kind};
use super::series::Series;
use super::window::Tick;
use super::{Bucket, LogLine, Profile};
use crate::protocol::{Event, Gpu, HookCost, ModuleSample, Record, Report, Sample, Status, Step};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Keyframe {
    at_ns: u64,
    /// Played into an empty profile, these restore its ranks, samples and findings.
    records: Vec<Record>,
    step: u64,
    /// Steps up to this one ran with other hooks, trainable parameters or sharding.
    changed_at: u64,
    steps: Vec<Step>,
    history: Vec<Bucket>,
    /// The progress of each rank, which may be ahead of `step`.
    ranks: Vec<RankSteps>,
    log: Vec<LogLine>,
    gpus: Vec<Vec<Gpu>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct RankSteps {
    rank: u32,
    step: u64,
    steps: Vec<Step>,
}

impl Profile {
    pub fn keyframe(&self) -> Keyframe {
        let at_ns = self.at_ns;
        let mut records = Vec::new();
        for (&id, rank) in &self.ranks {
            let at_ns = rank.hello.clock_ns.wrapping_add_signed(rank.lag_ns);
            let events = retell(rank).into_iter();
            records.extend(events.map(|event| Record { at_ns, rank: Some(id), event }));
        }
        let own = [
            Some(Event::Run(self.run.clone())),
            self.failure.clone().map(Event::Failed),
            Some(Event::Status(Status { state: self.state, ..Status::default() })),
            self.progress.clone().map(Event::Progress),
        ];
        records.extend(own.into_iter().flatten().map(|event| Record { at_ns, rank: None, event }));
        records.extend(self.raised.iter().cloned().map(|(rank, finding)| Record {
            at_ns,
            rank,
            event: Event::Finding(finding),
        }));
        let ranks = self.ranks.iter().map(|(&id, rank)| RankSteps {
            rank: id,
            step: rank.step,
            steps: rank.ahead.iter().cloned().collect(),
        });
        Keyframe {
            at_ns,
            records,
            step: self.step,
            changed_at: self.changed_at,
            steps: self.steps().iter().cloned().collect(),
            history: self.series.history.clone(),
            ranks: ranks.collect(),
            log: self.log.iter().cloned().collect(),
            gpus: self.gpus.iter().cloned().collect(),
        }
    }
}

impl From<Keyframe> for Profile {
    fn from(keyframe: Keyframe) -> Self {
        let mut profile = Self::default();
        keyframe.records.iter().for_each(|record| profile.apply(record));
        for RankSteps { rank, step, steps } in keyframe.ranks {
            if let Some(rank) = profile.ranks.get_mut(&rank) {
                (rank.step, rank.ahead) = (step, steps.into());
            }
        }
        let mut profile = Self {
            at_ns: keyframe.at_ns,
            step: keyframe.step,
            changed_at: keyframe.changed_at,
            series: Series { steps: keyframe.steps.into(), history: keyframe.history },
            log: keyframe.log.into(),
            gpus: keyframe.gpus.into(),
            ..profile
        };
        profile.find_ranks_behind();
        profile
    }
}

fn retell(rank: &Rank) -> Vec<Event> {
    let mut events = vec![Event::Hello(rank.hello.clone())];
    events.extend(rank.device.clone().map(Event::Device));
    events.extend([
        Event::Modules(rank.tree.modules.clone()),
        Event::Hooks(rank.hooks.clone()),
        Event::Status(rank.status.clone()),
        Event::Details(rank.details.clone()),
    ]);
    let ticks = &rank.window.ticks;
    // The first sample counts as a warm-up, so a settled window needs one to spare.
    let warm_up = rank.window.settled.then(Sample::default);
    let earlier = ticks.iter().take(ticks.len().saturating_sub(1)).map(|tick| sample(rank, tick));
    let samples = warm_up.into_iter().chain(earlier).map(Some).chain([rank.latest.clone()]);
    events.extend(samples.map(|sample| {
        Event::Report(Box::new(Report { steps: Vec::new(), sample, dropped: rank.dropped }))
    }));
    events.extend(rank.ended.then_some(Event::Done));
    events
}

/// The least sample that gives this tick. The first hook of each kind bears that kind's cost.
fn sample(rank: &Rank, tick: &Tick) -> Sample {
    let timed = rank.window.timed.iter().zip(&tick.times);
    let mut modules: Vec<_> = timed
        .map(|(&module, &time)| ModuleSample { module, time_ns: Some(time), ..Default::default() })
        .collect();
    if let Some((root, work)) = rank.tree.find("").zip(tick.work) {
        match modules.iter_mut().find(|row| row.module == root) {
            Some(row) => row.flops = Some(work),
            None => {
                modules.push(ModuleSample { module: root, flops: Some(work), ..Default::default() })
            }
        }
    }
    let mut unplaced = tick.hook_ns;
    let cost = |step_cost_ns| HookCost { step_cost_ns, ..HookCost::default() };
    let mut hooks: Vec<_> =
        rank.hooks.iter().map(|hook| unplaced[user_kind(hook)?].take().map(cost)).collect();
    hooks.truncate(hooks.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    Sample {
        step: tick.step,
        start_ns: tick.start_ns,
        time_ns: tick.time_ns,
        phases: tick.phases.clone(),
        spans: tick.spans.clone(),
        modules,
        hooks,
        ..Sample::default()
    }
}

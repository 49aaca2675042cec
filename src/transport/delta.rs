//! What a screen is sent after its first snapshot: only what differs from the one before.
//! Structure, figures, findings and log change at their own pace, so each field travels by itself.

use std::collections::BTreeMap;
use std::slice::from_ref;
use std::sync::Arc;

use super::patch::{Column, Entries, Patch, Replace, Slide, add_to_column, table_patch};
use crate::error::Failure;
use crate::profile::*;
use crate::protocol::*;

table_patch! {
    /// The changes to a snapshot, as a table of one row.
    Delta for Snapshot {
        schema: Replace<String>,
        at_ns: Replace<u64>,
        source: Replace<Option<Source>>,
        run: Replace<RunInfo>,
        config: Replace<Option<serde_json::Value>>,
        origins: Replace<BTreeMap<String, String>>,
        versions: Replace<BTreeMap<String, String>>,
        hardware: Replace<Hardware>,
        kinds: Replace<Vec<String>>,
        verbs: Replace<Vec<String>>,
        state: Replace<State>,
        stopped: Replace<bool>,
        unsharded: Replace<bool>,
        progress: Replace<Option<Progress>>,
        failure: Replace<Option<Failure>>,
        step: Replace<u64>,
        resumed_from: Replace<Option<u64>>,
        steps: Slide<Step>,
        history: Slide<Bucket>,
        metrics: Entries<Slide<MetricPoint>>,
        milestones: Slide<Milestone>,
        rates: Replace<Rates>,
        phases: Replace<BTreeMap<Phase, Mean>>,
        overall: Replace<Option<Overall>>,
        modules: ModulesPatch,
        hooks: HooksPatch,
        ranks: RanksPatch,
        collectives: Replace<Vec<CollectiveTraffic>>,
        compilation: Replace<Option<Arc<Compilation>>>,
        kernels: Replace<Option<Arc<KernelTable>>>,
        findings: Replace<Vec<Finding>>,
        stacks: Replace<Vec<StackGroup>>,
        hot_lines: Replace<Vec<HotLine>>,
        memory: Replace<Vec<MemoryReading>>,
        time_spent: Replace<Option<TimeSpent>>,
        log: Slide<LogLine>,
        dropped: Replace<u64>,
    }
}

table_patch! {
    ModulesPatch for ModuleRow {
        info: Replace<Arc<ModuleInfo>>,
        calls: Replace<Option<u64>>,
        flops: Replace<Option<Passes>>,
        time_ns: Replace<Option<Passes>>,
        lower_bound: Replace<bool>,
        estimated: Replace<bool>,
        expert_tokens: Replace<Vec<u64>>,
        recent_time_ns: Slide<u64>,
        memory: Replace<Option<Memory>>,
        numerics: Replace<Option<Box<Numerics>>>,
        traffic: Replace<Option<Traffic>>,
        inputs: Replace<Arc<Vec<String>>>,
        outputs: Replace<Arc<Vec<String>>>,
        ops: Replace<Arc<Vec<Op>>>,
        ranks: ModuleRanksPatch,
    }
}

table_patch! {
    ModuleRanksPatch for ModuleOnRank {
        rank: Replace<u32>,
        flops: Replace<Option<Passes>>,
        time_ns: Replace<Option<Passes>>,
    }
}

table_patch! {
    HooksPatch for HookRow {
        id: Replace<u64>,
        info: Replace<Arc<HookInfo>>,
        calls: Replace<Option<u64>>,
        cost_ns: Replace<Option<u64>>,
        share: Replace<Option<f64>>,
    }
}

table_patch! {
    RanksPatch for RankRow {
        rank: Replace<u32>,
        pid: Replace<u32>,
        host: Replace<String>,
        coords: Replace<RankCoords>,
        device: Replace<Option<Device>>,
        plan_hash: Replace<Option<String>>,
        bytes: Replace<Bytes>,
        memory: Replace<Option<MemoryReading>>,
        peak_resident: Replace<Option<u64>>,
        peak_at: Replace<Option<Moment>>,
        phases: Replace<BTreeMap<Phase, u64>>,
        timeline: LanePatch,
    }
}

/// A rank's new lane. Spans are most of what many ranks change, so they travel without field names.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LanePatch(Option<Lane>, Vec<(Phase, Option<u32>, u64, u64)>);

impl Patch for LanePatch {
    type Value = Option<Lane>;

    fn between(old: &Option<Lane>, new: &Option<Lane>) -> Option<Self> {
        let spans = new.iter().flat_map(|lane| &lane.spans);
        let spans = spans.map(|it| (it.phase, it.micro_batch, it.start_ns, it.time_ns));
        let lane = new.as_ref().map(|lane| Lane { spans: Vec::new(), ..*lane });
        (old != new).then(|| Self(lane, spans.collect()))
    }

    fn apply(&self, value: &mut Option<Lane>) -> Option<()> {
        let span = |&(phase, micro_batch, start_ns, time_ns)| Span {
            phase,
            micro_batch,
            start_ns,
            time_ns,
        };
        let spans = self.1.iter().map(span).collect();
        *value = self.0.as_ref().map(|lane| Lane { spans, ..*lane });
        Some(())
    }
}

impl Delta {
    pub fn new(old: &Snapshot, new: &Snapshot) -> Self {
        Self::of_rows(from_ref(old), from_ref(new))
    }

    /// The snapshot that follows `old`, or `None` if this delta was not made for it.
    pub fn applied_to(&self, old: Snapshot) -> Option<Snapshot> {
        let mut rows = vec![old];
        self.apply(&mut rows)?;
        rows.pop()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::profile::synthetic::{BUSY, Job, SILENT, module};

    fn sent(old: &Snapshot, new: &Snapshot) -> Value {
        serde_json::to_value(Delta::new(old, new)).unwrap()
    }

    fn eventful() -> Job {
        let mut job = Job::new(2, 2);
        job.train(35, |rank, sample| {
            sample.modules[0].time_ns.as_mut().unwrap().forward +=
                sample.step % 3 + u64::from(rank);
        });
        job.attach(&["memory", "time"]);
        job.loss = f64::NAN;
        job.train(2, |_, _| {});
        let op =
            Op { name: "mm".into(), pass: Pass::Forward, calls: 1, flops: None, time_ns: None };
        let detail = ModuleDetail {
            module: 2,
            inputs: vec!["f32[2]".into()],
            outputs: Vec::new(),
            ops: vec![op],
        };
        job.send(0, Event::Details(vec![detail]));
        let mut grown = job.modules.clone();
        grown.insert(3, module("h.0.lora", 10, vec![0]));
        job.send(2, Event::Modules(grown));
        job.wait(1, &[BUSY; 4]);
        job.wait(7, &["gather", SILENT, BUSY, BUSY]);
        job.train(1, |_, _| {});
        job.attach(&[]);
        job.ranks().for_each(|rank| job.send(rank, Event::Modules(job.modules[..3].into())));
        job.tell(Event::Log("a line".into()));
        job.tell(Event::Failed(Failure::run("rank 1 died")));
        job
    }

    #[test]
    fn a_client_that_applies_deltas_holds_what_a_fresh_snapshot_holds() {
        let records = [eventful().records, Job::compiled().records].concat();
        for every in [1, 7, 150] {
            let (mut profile, mut fresh) = (Profile::default(), Profile::default());
            let (mut last, mut held) = (Snapshot::default(), Snapshot::default());
            for record in records.chunks(every) {
                record.iter().for_each(|it| {
                    [&mut profile, &mut fresh].into_iter().for_each(|p| p.apply(it))
                });
                let new = profile.snapshot();
                let delta: Delta = serde_json::from_value(sent(&last, &new)).unwrap();
                (held, last) = (delta.applied_to(held).unwrap(), new);
                // No snapshot is taken of `fresh` itself, so it has kept no table from earlier.
                assert_eq!(held, fresh.clone().snapshot());
            }
        }
    }

    #[test]
    fn a_step_sends_its_figures_and_nothing_that_was_sent_before() {
        let mut job = Job::new(1, 1);
        (0..600).for_each(|line| job.tell(Event::Log(format!("line {line}"))));
        job.train(1100, |_, sample| {
            sample.modules[0].time_ns.as_mut().unwrap().forward += sample.step
        });
        let old = job.profile.snapshot();
        assert_eq!(sent(&old, &old), json!({"kept_rows": 1}));
        job.train(1, |_, _| {});
        job.tell(Event::Log("news".into()));
        let delta = sent(&old, &job.profile.snapshot());
        assert_eq!(delta["steps"][0][1][0][2].as_array().unwrap().len(), 1);
        assert_eq!(delta["log"][0][1][0][2].as_array().unwrap().len(), 1);
        let text = delta.to_string();
        assert!(text.len() < 3000 && !text.contains("mlp") && !text.contains("blocks"), "{text}");
    }

    #[test]
    fn a_delta_for_another_snapshot_is_refused() {
        let mut job = Job::new(1, 1);
        job.train(2, |_, _| {});
        let old = job.profile.snapshot();
        let delta = Delta::new(&old, &job.trained(1).snapshot());
        assert_eq!(delta.applied_to(Snapshot::default()), None);
    }
}

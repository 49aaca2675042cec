//! A run so far. In a recording it stands in for all the events before it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::parts::{Counts, Liveness, Timings, Totals, Window};
use crate::error::Failure;
use crate::profile::{
    self, Bucket, Health, Inventory, KernelTable, LogLine, MemorySeries, Profile, Rank, Series,
    Tree,
};
use crate::protocol::{
    Checksum, Compilation, Device, Excerpt, Fact, Finding, Gpu, Hello, HookInfo, MemoryReading,
    ModuleDetail, ModuleInfo, Phase, Progress, RunInfo, Sample, State, Status, Step,
};

/// The first line of a recording names this format.
pub const SCHEMA: &str = "dstop.recording/2";
/// How a keyframe's line starts.
pub const KEYFRAME: &str = r#"{"keyframe":"#;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Keyframe {
    at_ns: u64,
    run: RunInfo,
    state: State,
    failure: Option<Failure>,
    progress: Option<Progress>,
    step: u64,
    changed_at: u64,
    setup_since: u64,
    steps: Vec<Step>,
    history: Vec<Bucket>,
    evicted: Totals,
    /// The distinct trees and inventories, which ranks refer to by index.
    trees: Vec<Vec<ModuleInfo>>,
    inventories: Vec<Vec<HookInfo>>,
    ranks: Vec<StoredRank>,
    liveness: Liveness,
    began_ns: Option<u64>,
    trained_since_ns: Option<u64>,
    spent: BTreeMap<Phase, u64>,
    /// The facts that belong to no connected rank: the rank, the time and the fact.
    job_facts: Vec<(u32, u64, Fact)>,
    excerpts: BTreeMap<String, Excerpt>,
    past_findings: Vec<Finding>,
    log: Vec<LogLine>,
    gpus: Vec<Vec<Gpu>>,
}

#[derive(Serialize, Deserialize)]
struct StoredRank {
    rank: u32,
    hello: Hello,
    lag_ns: i64,
    device: Option<Device>,
    status: Status,
    tree: usize,
    inventory: usize,
    step: u64,
    ahead: Vec<Step>,
    latest: Option<Sample>,
    earlier: Option<Counts>,
    window: Window,
    timings: Timings,
    details: Vec<ModuleDetail>,
    compilation: Option<Arc<Compilation>>,
    kernels: Option<Arc<KernelTable>>,
    #[serde(default)]
    facts: Vec<(u64, Fact)>,
    /// The recent readings, those of the whole run, and the peak.
    #[serde(default)]
    memory: (VecDeque<MemoryReading>, Vec<MemoryReading>, Option<u64>),
    #[serde(default)]
    checksums: Vec<Checksum>,
    dropped: u64,
    ended: bool,
}

impl From<&Profile> for Keyframe {
    fn from(profile: &Profile) -> Self {
        let (mut trees, mut inventories) = (Vec::new(), Vec::new());
        let store = |(&id, rank): (&u32, &Rank)| StoredRank {
            rank: id,
            hello: rank.hello.clone(),
            lag_ns: rank.lag_ns,
            device: rank.device.clone(),
            status: rank.status.clone(),
            tree: place_among(&mut trees, &rank.tree),
            inventory: place_among(&mut inventories, &rank.inventory),
            step: rank.step,
            ahead: rank.ahead.iter().cloned().collect(),
            latest: rank.latest.clone(),
            earlier: rank.earlier.clone().map(Into::into),
            window: rank.window.clone().into(),
            timings: rank.timings.clone().into(),
            details: rank.details.clone(),
            compilation: rank.compilation.clone(),
            kernels: rank.kernels.clone(),
            facts: rank.facts.clone(),
            memory: (
                rank.memory.recent.clone(),
                rank.memory.whole_run.clone(),
                rank.memory.peak_resident,
            ),
            checksums: rank.checksums.clone(),
            dropped: rank.dropped,
            ended: rank.ended,
        };
        Self {
            at_ns: profile.at_ns,
            run: profile.run.clone(),
            state: profile.state,
            failure: profile.failure.clone(),
            progress: profile.progress.clone(),
            step: profile.step,
            changed_at: profile.changed_at,
            setup_since: profile.setup_since,
            steps: profile.steps().iter().cloned().collect(),
            history: profile.series.history.clone(),
            evicted: profile.series.evicted.clone().into(),
            ranks: profile.ranks.iter().map(store).collect(),
            trees: trees.iter().map(|tree| tree.modules.clone()).collect(),
            inventories: inventories.iter().map(|inventory| inventory.hooks.clone()).collect(),
            liveness: profile.liveness.clone().into(),
            began_ns: profile.began_ns,
            trained_since_ns: profile.trained_since_ns,
            spent: profile.series.spent.clone(),
            job_facts: profile.health.facts.clone(),
            excerpts: profile.health.excerpts.clone(),
            past_findings: profile.health.past_findings.clone(),
            log: profile.log.iter().cloned().collect(),
            gpus: profile.gpus.iter().cloned().collect(),
        }
    }
}

fn place_among<T>(distinct: &mut Vec<Arc<T>>, item: &Arc<T>) -> usize {
    distinct.iter().position(|known| Arc::ptr_eq(known, item)).unwrap_or_else(|| {
        distinct.push(item.clone());
        distinct.len() - 1
    })
}

/// Indices from the file go through the same checks as those from a source.
impl From<Keyframe> for Profile {
    fn from(keyframe: Keyframe) -> Self {
        let trees: Vec<_> = keyframe.trees.into_iter().map(Tree::new).map(Arc::new).collect();
        let inventories: Vec<_> =
            keyframe.inventories.into_iter().map(Inventory::new).map(Arc::new).collect();
        let restore = |stored: StoredRank| {
            let mut rank = Rank::new(stored.hello, stored.lag_ns);
            rank.tree = trees.get(stored.tree).cloned().unwrap_or_default();
            rank.inventory = inventories.get(stored.inventory).cloned().unwrap_or_default();
            rank.latest = stored.latest;
            rank.restart();
            let window = profile::Window::from(stored.window);
            if rank.latest.is_some() && rank.window.timed == window.timed {
                (rank.window, rank.earlier) = (window, stored.earlier.map(Into::into));
            }
            rank.timings = stored.timings.into();
            rank.set_details(stored.details);
            (rank.compilation, rank.kernels) = (stored.compilation, stored.kernels);
            (rank.device, rank.status) = (stored.device, stored.status);
            (rank.step, rank.ahead) = (stored.step, stored.ahead.into());
            (rank.facts, rank.dropped, rank.ended) = (stored.facts, stored.dropped, stored.ended);
            let (recent, whole_run, peak_resident) = stored.memory;
            rank.memory = MemorySeries { recent, whole_run, peak_resident };
            rank.checksums = stored.checksums;
            (stored.rank, rank)
        };
        let mut profile = Self {
            at_ns: keyframe.at_ns,
            run: keyframe.run,
            state: keyframe.state,
            failure: keyframe.failure,
            progress: keyframe.progress,
            ranks: keyframe.ranks.into_iter().map(restore).collect(),
            step: keyframe.step,
            changed_at: keyframe.changed_at,
            setup_since: keyframe.setup_since,
            series: Series {
                steps: keyframe.steps.into(),
                history: keyframe.history,
                evicted: keyframe.evicted.into(),
                spent: keyframe.spent,
            },
            began_ns: keyframe.began_ns,
            trained_since_ns: keyframe.trained_since_ns,
            health: Health {
                facts: keyframe.job_facts,
                excerpts: keyframe.excerpts,
                past_findings: keyframe.past_findings,
                positions: Vec::new(),
            },
            liveness: keyframe.liveness.into(),
            log: keyframe.log.into(),
            gpus: keyframe.gpus.into(),
            ..Self::default()
        };
        profile.find_ranks_behind();
        profile
    }
}

//! A run so far. In a recording it stands in for all the events before it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::parts::{Counts, Liveness, Timings, Totals, Window};
use crate::error::Failure;
use crate::profile::{
    self, Bucket, Inventory, KernelTable, LogLine, MemorySeries, MetricPoint, Milestone, Profile,
    Rank, Tree,
};
use crate::protocol::{
    Checksum, Compilation, Device, Excerpt, Fact, Finding, Gpu, Hello, HookInfo, HostReading,
    MemoryReading, ModuleDetail, ModuleInfo, Phase, Progress, RunInfo, Sample, State, Status, Step,
};

/// The first line of a recording names this format.
pub const SCHEMA: &str = "dstop.recording/2";
/// How a keyframe's line starts.
pub const KEYFRAME: &str = r#"{"keyframe":"#;

/// Declares a stored type. A field with `= PLACE` is copied to and from that place in the reducer's
/// type, and any other is left to the conversions below.
macro_rules! copied {
    ($(#[$attribute:meta])* $name:ident for $source:ty {
        $($(#[$meta:meta])* $field:ident: $type:ty $(= $($place:ident).+)?,)*
    }) => {
        #[derive(Default, Serialize, Deserialize)]
        $(#[$attribute])*
        pub struct $name {
            $($(#[$meta])* $field: $type,)*
        }

        impl $name {
            fn copy_of(source: &$source) -> Self {
                Self { $($($field: source.$($place).+.clone().into(),)?)* ..Self::default() }
            }

            fn move_into(&mut self, target: &mut $source) {
                $($(target.$($place).+ = std::mem::take(&mut self.$field).into();)?)*
            }
        }
    };
}

copied! {
    #[serde(default)]
    Keyframe for Profile {
        at_ns: u64 = at_ns,
        run: RunInfo = run,
        state: State = state,
        failure: Option<Failure> = failure,
        progress: Option<Progress> = progress,
        step: u64 = step,
        changed_at: u64 = changed_at,
        setup_since: u64 = setup_since,
        steps: Vec<Step> = series.steps,
        history: Vec<Bucket> = series.history,
        evicted: Totals = series.evicted,
        /// The distinct trees and inventories, which ranks refer to by index.
        trees: Vec<Vec<ModuleInfo>>,
        inventories: Vec<Vec<HookInfo>>,
        ranks: Vec<StoredRank>,
        liveness: Liveness = liveness,
        began_ns: Option<u64> = began_ns,
        trained_since_ns: Option<u64> = trained_since_ns,
        spent: BTreeMap<Phase, u64> = series.spent,
        /// The facts that belong to no connected rank: the rank, the time and the fact.
        job_facts: Vec<(u32, u64, Fact)> = health.facts,
        excerpts: BTreeMap<String, Excerpt> = health.excerpts,
        past_findings: Vec<Finding> = health.past_findings,
        log: Vec<LogLine> = log,
        gpus: Vec<Vec<Gpu>> = gpus,
        host: Vec<HostReading> = host,
        metrics: BTreeMap<String, Vec<MetricPoint>> = metrics.series,
        metric_ranks: BTreeMap<String, u32> = metrics.ranks,
        milestones: Vec<Milestone> = milestones,
    }
}

copied! {
    StoredRank for Rank {
        rank: u32,
        hello: Hello = hello,
        lag_ns: i64 = lag_ns,
        device: Option<Device> = device,
        status: Status = status,
        tree: usize,
        inventory: usize,
        step: u64 = step,
        ahead: Vec<Step> = ahead,
        latest: Option<Sample> = latest,
        earlier: Option<Counts>,
        window: Window,
        timings: Timings,
        details: Vec<ModuleDetail>,
        compilation: Option<Arc<Compilation>> = compilation,
        kernels: Option<Arc<KernelTable>> = kernels,
        #[serde(default)]
        facts: Vec<(u64, Fact)> = facts,
        /// The recent readings, those of the whole run, and the peak.
        #[serde(default)]
        memory: (VecDeque<MemoryReading>, Vec<MemoryReading>, Option<u64>),
        #[serde(default)]
        checksums: Vec<Checksum> = checksums,
        dropped: u64 = dropped,
        ended: bool = ended,
    }
}

impl From<&Profile> for Keyframe {
    fn from(profile: &Profile) -> Self {
        let (mut trees, mut inventories) = (Vec::new(), Vec::new());
        let store = |(&id, rank): (&u32, &Rank)| {
            let MemorySeries { recent, whole_run, peak_resident } = rank.memory.clone();
            StoredRank {
                rank: id,
                tree: place_among(&mut trees, &rank.tree),
                inventory: place_among(&mut inventories, &rank.inventory),
                earlier: rank.earlier.clone().map(Into::into),
                window: rank.window.clone().into(),
                timings: rank.timings.clone().into(),
                details: rank.details.clone(),
                memory: (recent, whole_run, peak_resident),
                ..StoredRank::copy_of(rank)
            }
        };
        Self {
            ranks: profile.ranks.iter().map(store).collect(),
            trees: trees.iter().map(|tree| tree.modules.clone()).collect(),
            inventories: inventories.iter().map(|inventory| inventory.hooks.clone()).collect(),
            ..Self::copy_of(profile)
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
    fn from(mut keyframe: Keyframe) -> Self {
        let mut profile = Self::default();
        keyframe.move_into(&mut profile);
        let trees: Vec<_> = keyframe.trees.into_iter().map(Tree::new).map(Arc::new).collect();
        let inventories: Vec<_> =
            keyframe.inventories.into_iter().map(Inventory::new).map(Arc::new).collect();
        for mut stored in keyframe.ranks {
            let mut rank = Rank::default();
            stored.move_into(&mut rank);
            rank.tree = trees.get(stored.tree).cloned().unwrap_or_default();
            rank.inventory = inventories.get(stored.inventory).cloned().unwrap_or_default();
            rank.restart();
            let window = profile::Window::from(stored.window);
            if rank.latest.is_some() && rank.window.timed == window.timed {
                (rank.window, rank.earlier) = (window, stored.earlier.map(Into::into));
            }
            rank.timings = stored.timings.into();
            rank.set_details(stored.details);
            let (recent, whole_run, peak_resident) = stored.memory;
            rank.memory = MemorySeries { recent, whole_run, peak_resident };
            profile.ranks.insert(stored.rank, rank);
        }
        profile.find_ranks_behind();
        profile
    }
}

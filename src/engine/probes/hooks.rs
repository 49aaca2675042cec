//! The one table of hooks. Dispatch reads it and the inventory lists it, so the two cannot differ.

use strum::{EnumCount, VariantArray};

use super::numerics::StatisticsByModule;
use super::tensor_probe::TensorProbe;
use crate::config::HookKind;
use crate::engine::partition::Partition;
use crate::error::Failure;
use crate::protocol::{HookCost, HookInfo, Owner};

/// A new probe for one step, if hooks of this kind read tensors. The recorder measures the others.
pub fn tensor_probe(kind: HookKind) -> Option<Box<dyn TensorProbe>> {
    match kind {
        HookKind::Numerics => Some(Box::<StatisticsByModule>::default()),
        _ => None,
    }
}

/// In which steps the hooks of a kind run.
#[derive(PartialEq)]
pub enum Cadence {
    EveryStep,
    SampledSteps,
    ProfiledSteps,
}

pub fn cadence(kind: HookKind) -> Cadence {
    match kind {
        HookKind::Flops | HookKind::Time => Cadence::EveryStep,
        HookKind::Kernels => Cadence::ProfiledSteps,
        _ => Cadence::SampledSteps,
    }
}

fn owner(kind: HookKind) -> Owner {
    match kind {
        HookKind::Gather | HookKind::Reduce | HookKind::Release => Owner::Zero,
        HookKind::Receive | HookKind::Send => Owner::Pipeline,
        _ => Owner::User,
    }
}

/// Parses a kind that users may attach and detach. For any other kind, the error says why not.
pub fn parse_user_kind(name: &str) -> Result<HookKind, Failure> {
    let owner = match name.parse() {
        Ok(kind) if owner(kind) == Owner::User => return Ok(kind),
        Ok(HookKind::Gather | HookKind::Release) => {
            "ZeRO-3, and a module that lost one would run without its weights; `unshard` takes \
             them all off safely, and `reshard` puts them back"
        }
        Ok(HookKind::Reduce) => {
            "ZeRO, and without them the replicas would drift apart; a module loses its own when \
             you `freeze` it"
        }
        Ok(_) => {
            "the pipeline, whose stages cannot work without them; they follow from \
             `parallel.pipeline`"
        }
        Err(_) => {
            let mut kinds = HookKind::user_names();
            let (last, others) = (kinds.pop().unwrap_or_default(), kinds.join(", "));
            return Err(Failure::usage(format!(
                "`{name}` is no kind of hook; use {others} or {last}"
            )));
        }
    };
    Err(Failure::run(format!("`{name}` hooks belong to {owner}")))
}

#[derive(Clone, Copy, Default)]
struct Hook {
    calls: u64,
    cost_ns: u64,
    reported_ns: u64,
}

pub struct Registry {
    table: Vec<[Option<Hook>; HookKind::COUNT]>,
}

impl Registry {
    pub fn new(nodes: usize) -> Self {
        Self { table: vec![[None; HookKind::COUNT]; nodes] }
    }

    pub fn has(&self, node: usize, kind: HookKind) -> bool {
        self.table[node][kind as usize].is_some()
    }

    pub fn any(&self, kind: HookKind) -> bool {
        (0..self.table.len()).any(|node| self.has(node, kind))
    }

    /// Adds to the totals of a hook, if it is attached.
    pub fn charge(&mut self, node: usize, kind: HookKind, calls: u64, cost_ns: u64) {
        if let Some(hook) = &mut self.table[node][kind as usize] {
            (hook.calls, hook.cost_ns) = (hook.calls + calls, hook.cost_ns + cost_ns);
        }
    }

    /// Attaches or detaches a hook. A hook that is already attached keeps its counts.
    pub fn set(&mut self, node: usize, kind: HookKind, attached: bool) {
        let slot = &mut self.table[node][kind as usize];
        *slot = attached.then(|| slot.unwrap_or_default());
    }

    /// Divides a cost evenly among the hooks of these kinds on these nodes.
    pub fn share(&mut self, nodes: std::ops::Range<usize>, kinds: &[HookKind], cost_ns: u64) {
        let slots = nodes.flat_map(|node| kinds.iter().map(move |&kind| (node, kind)));
        let count = slots.clone().filter(|&(node, kind)| self.has(node, kind)).count() as u64;
        slots.for_each(|(node, kind)| self.charge(node, kind, 0, cost_ns / count.max(1)));
    }

    pub fn share_among_all(&mut self, kind: HookKind, cost_ns: u64) {
        self.share(0..self.table.len(), &[kind], cost_ns);
    }

    pub fn inventory(&self, partition: &Partition) -> Vec<HookInfo> {
        let kinds = |node| HookKind::VARIANTS.iter().map(move |&kind| (node, kind));
        let slots = (0..self.table.len()).flat_map(kinds);
        let info = |(node, kind): (usize, HookKind)| HookInfo {
            kind: <&str>::from(kind).into(),
            module: partition.path(node).into(),
            owner: owner(kind),
            function: None,
            source: None,
        };
        slots.filter(|&(node, kind)| self.has(node, kind)).map(info).collect()
    }

    /// Each hook's cost, in the inventory's order. `steps` have run since the last call.
    pub fn costs(&mut self, steps: u64) -> Vec<Option<HookCost>> {
        let cost = |hook: &mut Hook| {
            let new_ns = hook.cost_ns - std::mem::replace(&mut hook.reported_ns, hook.cost_ns);
            let step_cost_ns = new_ns / steps.max(1);
            Some(HookCost { calls: hook.calls, cost_ns: hook.cost_ns, step_cost_ns })
        };
        self.table.iter_mut().flatten().flatten().map(cost).collect()
    }
}

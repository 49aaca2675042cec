//! The one table of hooks. Dispatch reads it and the inventory lists it, so the two cannot differ.

use crate::engine::partition::Partition;
use crate::error::Failure;
use crate::protocol::{HookCost, HookInfo, Owner};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Receive,
    Gather,
    Flops,
    Time,
    Memory,
    Numerics,
    Reduce,
    Release,
    Send,
}

impl Kind {
    /// Every kind, in firing order.
    const ALL: [Self; 9] = {
        use Kind::*;
        [Receive, Gather, Flops, Time, Memory, Numerics, Reduce, Release, Send]
    };
    pub const USER: [Self; 4] = [Self::Flops, Self::Time, Self::Memory, Self::Numerics];

    pub fn name(self) -> &'static str {
        ["receive", "gather", "flops", "time", "memory", "numerics", "reduce", "release", "send"]
            [self as usize]
    }

    fn owner(self) -> Owner {
        match self {
            Self::Gather | Self::Reduce | Self::Release => Owner::Zero,
            Self::Receive | Self::Send => Owner::Pipeline,
            _ => Owner::User,
        }
    }

    /// Parses a kind that users may attach and detach. For any other kind, the error says why not.
    pub fn for_user(name: &str) -> Result<Self, Failure> {
        match Self::ALL.into_iter().find(|kind| kind.name() == name) {
            Some(kind) if kind.owner() == Owner::User => Ok(kind),
            Some(Self::Gather | Self::Release) => Err(Failure::run(format!(
                "`{name}` hooks belong to ZeRO-3, and a module that lost one would run without its \
                 weights; `unshard` takes them all off safely, and `reshard` puts them back"
            ))),
            Some(Self::Reduce) => Err(Failure::run(
                "`reduce` hooks belong to ZeRO, and without them the replicas would drift apart; \
                 a module loses its own when you `freeze` it",
            )),
            Some(_) => Err(Failure::run(format!(
                "`{name}` hooks belong to the pipeline, whose stages cannot work without them; \
                 they follow from `parallel.pipeline`"
            ))),
            None => Err(Failure::usage(format!(
                "`{name}` is no kind of hook; use flops, time, memory or numerics"
            ))),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Hook {
    pub calls: u64,
    pub cost_ns: u64,
    reported_ns: u64,
}

pub struct Registry {
    table: Vec<[Option<Hook>; Kind::ALL.len()]>,
}

impl Registry {
    pub fn new(nodes: usize) -> Self {
        Self { table: vec![Default::default(); nodes] }
    }

    pub fn has(&self, node: usize, kind: Kind) -> bool {
        self.table[node][kind as usize].is_some()
    }

    pub fn any(&self, kind: Kind) -> bool {
        (0..self.table.len()).any(|node| self.has(node, kind))
    }

    pub fn get(&mut self, node: usize, kind: Kind) -> Option<&mut Hook> {
        self.table[node][kind as usize].as_mut()
    }

    /// Attaches or detaches a hook. A hook that is already attached keeps its counts.
    pub fn set(&mut self, node: usize, kind: Kind, attached: bool) {
        let slot = &mut self.table[node][kind as usize];
        *slot = attached.then(|| slot.unwrap_or_default());
    }

    /// Divides a cost evenly among the hooks of these kinds on these nodes.
    pub fn share(&mut self, nodes: std::ops::Range<usize>, kinds: &[Kind], cost_ns: u64) {
        let rows = &mut self.table[nodes];
        let held =
            rows.iter().flat_map(|row| kinds.iter().filter(|&&kind| row[kind as usize].is_some()));
        let Some(each) = cost_ns.checked_div(held.count() as u64) else { return };
        for (row, &kind) in
            (0..rows.len()).flat_map(|row| kinds.iter().map(move |kind| (row, kind)))
        {
            if let Some(hook) = &mut rows[row][kind as usize] {
                hook.cost_ns += each;
            }
        }
    }

    pub fn share_among_all(&mut self, kind: Kind, cost_ns: u64) {
        self.share(0..self.table.len(), &[kind], cost_ns);
    }

    pub fn inventory(&self, partition: &Partition) -> Vec<HookInfo> {
        let slots = (0..self.table.len()).flat_map(|node| Kind::ALL.map(|kind| (node, kind)));
        let info = |(node, kind): (usize, Kind)| HookInfo {
            kind: kind.name().into(),
            module: partition.path(node).into(),
            owner: kind.owner(),
            function: None,
            source: None,
        };
        slots.filter(|&(node, kind)| self.has(node, kind)).map(info).collect()
    }

    /// Each hook's cost, in the inventory's order. `steps` have run since the last call.
    pub fn costs(&mut self, steps: u64) -> Vec<Option<HookCost>> {
        let cost = |hook: &mut Hook| {
            let new_ns = hook.cost_ns - std::mem::replace(&mut hook.reported_ns, hook.cost_ns);
            Some(HookCost {
                calls: hook.calls,
                cost_ns: hook.cost_ns,
                step_cost_ns: new_ns / steps.max(1),
            })
        };
        self.table.iter_mut().flatten().flatten().map(cost).collect()
    }
}

//! A stage's weights, gradients and optimizer state, spread over its replicas.
//!
//! Stage 0 keeps everything everywhere. Stage 1 shards the optimizer state, stage 2 the gradients
//! too, and stage 3 the weights too.

mod buffers;
mod gather;
mod reduce;
mod update;
mod weight;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::Result;
use tch::{Kind, Tensor};
pub use update::StepNorms;
pub use weight::{OptimizerState, Weight, moment_count};

use super::comm::{Groups, Pending, RankGrid};
use super::device::Hardware;
use crate::config::HookKind;
use crate::engine::ffi::tensors::{element_bytes, storage_bytes};
use crate::engine::nn::{Role, Weights};
use crate::engine::partition::{LayerOp, Partition, Unit};
use crate::engine::probes::{Probes, Squares};
use crate::plan::shards::ShardPlan;
use crate::protocol::Bytes;

pub struct Zero {
    pub plan: ShardPlan,
    pub units: Vec<Unit>,
    /// The weights that this stage holds, by parameter id.
    pub weights: BTreeMap<usize, Weight>,
    /// The ids of the buffers among `weights`, which belong to no unit.
    buffers: Vec<usize>,
    /// The ZeRO stage in effect, which is 0 if there is only one replica.
    pub level: u8,
    /// ZeRO-3's hooks are on, and weights are whole only while they are needed.
    pub sharded: bool,
    grid: RankGrid,
    groups: Rc<Groups>,
    probes: Probes,
    /// The all-gathers under way, by unit.
    arriving: HashMap<usize, Pending>,
    /// The reduce under way, and its unit. There is only one, since it holds a whole gradient.
    reducing: Option<(usize, Pending)>,
    /// By unit: the step's reduced gradients, flat.
    reduced: HashMap<usize, Tensor>,
    norms: Norms,
}

/// Sums of squares over this rank's shares, by parameter.
#[derive(Default)]
struct Norms {
    gradients: BTreeMap<usize, f64>,
    /// The sums for a weight and for its update.
    changes: Vec<(usize, [Squares; 2])>,
}

impl Weights for Zero {
    fn resident(&self, parameter: usize) -> Option<&Tensor> {
        self.weights.get(&parameter).filter(|weight| weight.resident).map(|weight| &weight.leaf)
    }
}

impl Zero {
    /// Allocates the master weights. The caller must fill them, and then call `start`.
    pub fn new(
        partition: &Partition,
        plan: ShardPlan,
        level: u8,
        grid: RankGrid,
        hardware: &Hardware,
        groups: Rc<Groups>,
        probes: Probes,
    ) -> Result<Self> {
        let units = partition.units(&plan, grid.stage);
        let weight = |&id: &usize| {
            let parameter = &partition.tree.parameters[id];
            Ok((id, Weight::new(parameter, id, &plan, (grid.replica, grid.replicas), hardware)?))
        };
        let is_own_buffer = |&id: &usize| {
            partition.tree.parameters[id].role == Role::Buffer
                && plan.entries[id].stages.contains(&grid.stage)
        };
        let buffers: Vec<_> = (0..plan.entries.len()).filter(is_own_buffer).collect();
        let ids = units.iter().flat_map(|unit| &unit.parameters).chain(&buffers);
        Ok(Self {
            weights: ids.map(weight).collect::<Result<_>>()?,
            buffers,
            plan,
            units,
            level: if grid.replicas > 1 { level } else { 0 },
            sharded: true,
            grid,
            groups,
            probes,
            arriving: HashMap::new(),
            reducing: None,
            reduced: HashMap::new(),
            norms: Norms::default(),
        })
    }

    pub fn start(&mut self) -> Result<()> {
        if self.level < 3 {
            self.unshard()?;
        }
        self.set_hooks();
        Ok(())
    }

    /// Gathers every weight until `reshard`, and detaches the gather and release hooks.
    pub fn unshard(&mut self) -> Result<()> {
        self.sharded = false;
        for unit in 0..self.units.len() {
            self.start_gather(unit)?;
            self.finish_gather(unit)?;
            self.for_each_weight(unit, Weight::fold_master_in);
        }
        self.set_hooks();
        Ok(())
    }

    pub fn reshard(&mut self) -> Result<()> {
        for unit in 0..self.units.len() {
            self.for_each_weight(unit, Weight::split_master_off);
            self.release(unit)?;
        }
        self.sharded = true;
        self.set_hooks();
        Ok(())
    }

    /// The most that `unshard` would add to this rank's memory: the whole weights, plus the buffer
    /// of one unit's gather.
    pub fn unsharding_bytes(&self) -> u64 {
        let unit = |unit: &Unit| {
            unit.parameters.iter().map(|id| element_bytes(&self.weights[id].padded)).sum::<u64>()
        };
        self.units.iter().map(unit).sum::<u64>() + self.units.iter().map(unit).max().unwrap_or(0)
    }

    /// A frozen parameter keeps its optimizer state, so that unfreezing it continues where it was.
    pub fn replace_plan(&mut self, plan: ShardPlan) {
        self.drop_gradients();
        for (&id, weight) in &mut self.weights {
            weight.leaf = weight.leaf.set_requires_grad(plan.entries[id].trainable);
        }
        self.plan = plan;
        self.set_hooks();
    }

    fn set_hooks(&self) {
        let hooks = &mut self.probes.recorder().hooks;
        let mut reduces = BTreeMap::new();
        for unit in &self.units {
            let trains = unit.parameters.iter().any(|&id| self.plan.entries[id].trainable);
            for (place, &(_, node)) in unit.users.iter().enumerate() {
                hooks.set(node, HookKind::Gather, self.sharded);
                hooks.set(node, HookKind::Release, self.sharded);
                *reduces.entry(node).or_default() |= place == 0 && trains && self.grid.replicas > 1;
            }
        }
        reduces.into_iter().for_each(|(node, reduces)| hooks.set(node, HookKind::Reduce, reduces));
    }

    pub fn before(&mut self, layer_op: &LayerOp) -> Result<()> {
        if !self.sharded {
            return Ok(());
        }
        let probes = self.probes.clone();
        for need in layer_op.needs.iter().chain(&layer_op.prefetch) {
            self.request(*need)?;
        }
        for need in &layer_op.needs {
            probes
                .fire(need.node, HookKind::Gather, || self.receive(need.unit, Some(need.node)))?;
        }
        Ok(())
    }

    pub fn after(&mut self, layer_op: &LayerOp) -> Result<()> {
        let probes = self.probes.clone();
        for need in &layer_op.release {
            probes.fire(need.node, HookKind::Release, || self.release(need.unit))?;
        }
        for need in &layer_op.reduce {
            probes.fire(need.node, HookKind::Reduce, || self.start_reduce(need.unit))?;
        }
        Ok(())
    }

    /// Whether a layer's output is a view of a weight that is about to be freed.
    pub fn would_free(&self, layer_op: &LayerOp, output: &Tensor) -> bool {
        let ids = || layer_op.needs.iter().flat_map(|need| &self.units[need.unit].parameters);
        self.sharded && ids().any(|id| self.weights[id].backs(output))
    }

    pub fn held_bytes(&self) -> Bytes {
        let (mut params, mut optimizer) = (0, 0);
        let mut grads: u64 = self.reduced.values().map(storage_bytes).sum();
        for weight in self.weights.values() {
            let master = if weight.master_is_view { 0 } else { storage_bytes(&weight.master) };
            let beside_bf16 = weight.resident
                && weight.padded.kind() != Kind::Float
                && weight.leaf.requires_grad();
            *(if beside_bf16 { &mut optimizer } else { &mut params }) += master;
            params += storage_bytes(&weight.padded);
            let moments = weight.state.iter().flat_map(|state| &state.moments);
            optimizer += moments.map(storage_bytes).sum::<u64>();
            if self.grid.replicas == 1 {
                grads += weight.gradient.as_ref().map_or(0, storage_bytes);
            }
        }
        let [params, grads, optimizer] = [params, grads, optimizer].map(Some);
        Bytes { params, grads, optimizer, ..Bytes::default() }
    }

    fn for_each_weight(&mut self, unit: usize, mut act: impl FnMut(&mut Weight)) {
        for id in &self.units[unit].parameters {
            act(self.weights.get_mut(id).expect("a unit's parameters are held"));
        }
    }

    /// The module that a unit's traffic is attributed to.
    fn anchor(&self, unit: usize) -> Option<usize> {
        self.units[unit].users.first().map(|user| user.1)
    }
}

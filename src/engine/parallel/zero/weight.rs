//! One parameter on one rank.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::config::{Optimizer, OptimizerKind};
use crate::engine::ffi::tensors::{set_resident, storage_bytes};
use crate::engine::nn::{Parameter, Role};
use crate::engine::parallel::Hardware;
use crate::plan::shards::{ShardPlan, padded_piece, piece};

pub struct Weight {
    /// The tensor that modules see, in the run's precision.
    pub leaf: Tensor,
    /// The leaf's storage, flat and padded to whole pieces. Autograd does not see writes to it.
    pub padded: Tensor,
    pub resident: bool,
    /// The elements that this rank updates.
    pub owned: Range<u64>,
    /// The part of `owned` that this rank counts and saves, so that replicas do not repeat it.
    pub share: Range<u64>,
    /// The values of `owned`: in fp32, or in the run's precision for an adapter's base. It is a view
    /// of `padded` if that has the same type and stays resident. A buffer's is its value between steps.
    pub master: Tensor,
    pub master_is_view: bool,
    /// The whole fp32 gradient of this rank's micro-batches since the last reduce.
    pub unreduced: Option<Tensor>,
    /// The reduced gradient of `owned`, set once the step's passes are over.
    pub gradient: Option<Tensor>,
    /// Whether backward gave this weight a gradient on this rank in this step.
    pub touched: bool,
    /// The optimizer's state, which is created at the weight's first update.
    pub state: Option<OptimizerState>,
}

pub struct OptimizerState {
    /// The moments of the owned elements: two for Adam, one for SGD with momentum, or else none.
    pub moments: Vec<Tensor>,
    /// The number of updates so far, as a scalar tensor.
    pub updates: Tensor,
}

impl Weight {
    /// Creates a weight that has no values yet. Only a buffer is resident.
    pub fn new(
        Parameter { shape, role, .. }: &Parameter,
        id: usize,
        plan: &ShardPlan,
        (replica, replicas): (u32, u32),
        hardware: &Hardware,
    ) -> Result<Self> {
        let elements = plan.entries[id].elements;
        let (kind, master_kind, parts) = match role {
            Role::Buffer => (Kind::Float, Kind::Float, 1),
            Role::Base => (hardware.kind, hardware.kind, plan.parts),
            Role::Weight | Role::Adapter => (hardware.kind, Kind::Float, plan.parts),
        };
        let length = padded_piece(elements, parts) * u64::from(parts);
        let padded = Tensor::f_empty([length as i64], (kind, hardware.device))?;
        let leaf = padded.narrow(0, 0, elements as i64).view(shape.as_slice()).data();
        let resident = *role == Role::Buffer;
        if !resident {
            set_resident(&padded, false)?;
        }
        let owned = if resident { 0..elements } else { plan.owned(id, replica) };
        let owned_length = (owned.end - owned.start) as i64;
        Ok(Self {
            leaf: leaf.set_requires_grad(plan.entries[id].trainable),
            padded,
            resident,
            master: Tensor::f_empty([owned_length], (master_kind, hardware.device))?,
            master_is_view: false,
            owned,
            share: piece(elements, replicas, replica),
            unreduced: None,
            gradient: None,
            touched: false,
            state: None,
        })
    }

    pub fn set_resident(&mut self, resident: bool) -> Result<()> {
        if self.resident != resident {
            set_resident(&self.padded, resident)?;
            self.resident = resident;
        }
        Ok(())
    }

    /// Makes the master a view of the whole weight, to save memory while that stays resident.
    pub fn fold_master_in(&mut self) {
        if self.padded.kind() == self.master.kind() {
            (self.master, self.master_is_view) = (part(&self.padded, &self.owned, 0), true);
        }
    }

    /// Gives the master its own memory again. Call this before the whole weight is freed.
    pub fn split_master_off(&mut self) {
        if self.master_is_view {
            (self.master, self.master_is_view) = (self.master.copy(), false);
        }
    }

    /// This rank's share of a tensor that covers `owned`.
    pub fn share_of(&self, tensor: &Tensor) -> Tensor {
        part(tensor, &self.share, self.owned.start)
    }

    /// Whether a tensor is a view of the whole weight.
    pub fn backs(&self, tensor: &Tensor) -> bool {
        let offset = || (tensor.data_ptr() as u64).wrapping_sub(self.padded.data_ptr() as u64);
        self.resident && offset() < storage_bytes(&self.padded)
    }
}

/// A range of a flat tensor whose first element has the index `first`.
pub fn part(flat: &Tensor, range: &Range<u64>, first: u64) -> Tensor {
    flat.narrow(0, (range.start - first) as i64, (range.end - range.start) as i64)
}

pub fn moment_count(optimizer: &Optimizer) -> usize {
    match optimizer.kind {
        OptimizerKind::Sgd => usize::from(optimizer.momentum != 0.0),
        OptimizerKind::AdamW | OptimizerKind::Adam => 2,
    }
}

impl OptimizerState {
    pub fn new(master: &Tensor, optimizer: &Optimizer) -> Self {
        Self {
            moments: (0..moment_count(optimizer)).map(|_| master.zeros_like()).collect(),
            updates: Tensor::zeros([0; 0], (Kind::Float, master.device())),
        }
    }
}

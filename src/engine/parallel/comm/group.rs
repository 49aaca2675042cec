//! Collectives on tensors of any device.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::engine::ffi::c10d::{Backend, Operation, Work};

pub struct Group {
    pub rank: usize,
    pub size: usize,
    /// The Gloo backend; `None` in a group of one rank.
    pub(super) gloo: Option<Backend>,
    pub(super) nccl: Option<Backend>,
}

/// An operation under way. Its tensor must not be touched until it is finished.
#[must_use]
pub struct Pending {
    works: Vec<Work>,
    result: Tensor,
    sum_rows: bool,
    /// The original GPU tensor, when `result` is a CPU copy made for Gloo.
    home: Option<Tensor>,
}

impl Pending {
    pub fn finish(self) -> Result<Tensor> {
        for work in self.works {
            work.finish().map_err(PeerLost)?;
        }
        let mut result = self.result;
        if self.sum_rows {
            result = result.sum_dim_intlist(0, false, None);
        }
        Ok(match self.home {
            Some(home) if self.sum_rows => result.to_device(home.device()),
            Some(mut home) => {
                home.copy_(&result);
                home
            }
            None => result,
        })
    }
}

/// A communication error. The supervisor blames the rank that went away, not the one reporting it.
#[derive(Debug, thiserror::Error)]
#[error("lost contact with another rank: {0}")]
pub struct PeerLost(anyhow::Error);

impl Group {
    /// Adds up a few numbers over the group, and waits for the result.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        if self.size == 1 {
            return Ok(values.to_vec());
        }
        Ok(Vec::try_from(self.all_reduce(&Tensor::from_slice(values))?.finish()?)?)
    }

    /// Collects one number from every rank, and returns them in rank order.
    pub fn exchange(&self, value: f64) -> Result<Vec<f64>> {
        let mut values = vec![0.0; self.size];
        values[self.rank] = value;
        self.sum(&values)
    }

    /// Sums a tensor over the group, in place.
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Pending> {
        self.in_place(Operation::AllReduce, tensor, 0)
    }

    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<Pending> {
        Ok(Pending { home: None, ..self.in_place(Operation::Send, tensor, to)? })
    }

    pub fn receive(&self, tensor: &Tensor, from: usize) -> Result<Pending> {
        self.in_place(Operation::Receive, tensor, from)
    }

    /// Fills in the other ranks' rows. Each rank must have filled its own row.
    pub fn all_gather(&self, rows: &Tensor) -> Result<Pending> {
        self.start(rows, |backend, native, pending| {
            let row = |rank: usize| pending.result.get(rank as i64);
            if native {
                return Ok(vec![backend.start(Operation::AllGather, rows, &row(self.rank), 0)?]);
            }
            // Gloo's own all-gather copies everything through a temporary.
            let broadcast =
                |root| backend.start(Operation::Broadcast, &row(root), &row(root), root);
            (0..self.size).map(broadcast).collect()
        })
    }

    /// Gives rank `i` the sum of row `i` over all ranks.
    pub fn reduce_scatter(&self, rows: &Tensor) -> Result<Pending> {
        self.start(rows, |backend, native, pending| {
            let input = pending.result.shallow_clone();
            // Gloo's own reduce-scatter is an all-reduce, and so moves twice the bytes.
            let (operation, output) = match native {
                true => (Operation::ReduceScatter, input.get(0).empty_like()),
                false => (Operation::AllToAll, input.empty_like()),
            };
            let work = backend.start(operation, &output, &input, 0)?;
            (pending.result, pending.sum_rows) = (output, !native);
            Ok(vec![work])
        })
    }

    fn in_place(&self, operation: Operation, tensor: &Tensor, peer: usize) -> Result<Pending> {
        self.start(tensor, |backend, _, pending| {
            Ok(vec![backend.start(operation, &pending.result, &pending.result, peer)?])
        })
    }

    /// Starts an operation. `begin` gets the backend, whether that is NCCL, and a `Pending` whose
    /// tensor is on a device that the backend can reach.
    fn start(
        &self,
        tensor: &Tensor,
        begin: impl FnOnce(&Backend, bool, &mut Pending) -> Result<Vec<Work>>,
    ) -> Result<Pending> {
        let result = tensor.shallow_clone();
        let mut pending = Pending { works: Vec::new(), result, sum_rows: false, home: None };
        let Some(gloo) = self.gloo.as_ref().filter(|_| tensor.numel() > 0) else {
            return Ok(pending);
        };
        let on_gpu = tensor.device().is_cuda();
        let nccl = self.nccl.as_ref().filter(|_| on_gpu);
        if on_gpu && nccl.is_none() {
            pending.home =
                Some(std::mem::replace(&mut pending.result, tensor.to_device(Device::Cpu)));
        }
        pending.works =
            begin(nccl.unwrap_or(gloo), nccl.is_some(), &mut pending).map_err(PeerLost)?;
        Ok(pending)
    }
}

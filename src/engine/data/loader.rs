//! Takes micro-batches from the data source to the device, without making the host wait for a GPU.

use std::ops::Range;

use anyhow::{Result, anyhow};
use tch::{Device, Kind, Tensor};

use crate::engine::ffi::panics::caught;
use crate::engine::nn::{Batch, Data};
use crate::error::Failure;

/// What a stage needs of a batch: the first the inputs, the last the labels, and every stage the
/// lengths of packed sequences.
#[derive(Clone, Copy)]
pub struct Needs {
    pub inputs: bool,
    pub labels: bool,
    pub lengths: bool,
}

pub struct Loader {
    data: Data,
    device: Device,
    /// The type that float inputs get.
    kind: Kind,
    needs: Needs,
    prefetched: Option<(Range<u64>, Result<Batch>)>,
}

impl Loader {
    pub fn new(data: Data, (kind, device): (Kind, Device), needs: Needs) -> Self {
        Self { data, device, kind, needs, prefetched: None }
    }

    /// Reads a batch into host memory ahead of its use. A failure is kept until then.
    pub fn prefetch(&mut self, samples: Range<u64>) {
        self.prefetched = Some((samples.clone(), caught(|| self.read(samples))));
    }

    pub fn load(&mut self, samples: Range<u64>) -> Result<Batch> {
        let batch = match self.prefetched.take_if(|(ahead, _)| *ahead == samples) {
            Some((_, batch)) => batch?,
            None => self.read(samples)?,
        };
        let input = |tensor: &Tensor| {
            let tensor = upload(&tensor.detach(), self.device);
            if tensor.is_floating_point() { tensor.to_kind(self.kind) } else { tensor }
        };
        Ok(Batch {
            inputs: batch.inputs.iter().map(input).collect(),
            labels: batch.labels.iter().map(|label| upload(label, self.device)).collect(),
            lengths: batch.lengths,
        })
    }

    fn read(&mut self, samples: Range<u64>) -> Result<Batch> {
        if !(self.needs.inputs || self.needs.labels || self.needs.lengths) {
            return Ok(Batch::default());
        }
        let mut batch =
            (self.data)(samples.clone()).map_err(|error| match error.downcast::<Failure>() {
                Ok(failure) => anyhow!(*failure),
                Err(error) => anyhow!("the data source failed on samples {samples:?}: {error}"),
            })?;
        batch.inputs.retain(|_| self.needs.inputs);
        batch.labels.retain(|_| self.needs.labels);
        for tensor in batch.inputs.iter_mut().chain(&mut batch.labels) {
            *tensor = pinned_for(self.device, tensor);
        }
        Ok(batch)
    }
}

/// Pins a CPU tensor that is bound for a GPU. A copy from unpinned memory would wait for all the
/// work that the GPU has queued.
fn pinned_for(device: Device, tensor: &Tensor) -> Tensor {
    if device.is_cuda() && tensor.device() == Device::Cpu {
        tensor.detach().contiguous().internal_pin_memory(device)
    } else {
        tensor.shallow_clone()
    }
}

fn upload(pinned: &Tensor, device: Device) -> Tensor {
    pinned.to_device_(device, pinned.kind(), device.is_cuda(), false)
}

/// Moves any tensor to the device, with no wait if that is a GPU.
pub fn to_device(tensor: &Tensor, device: Device) -> Tensor {
    upload(&pinned_for(device, tensor), device)
}

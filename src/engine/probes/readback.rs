//! Brings small results from the GPU to the host without a wait of their own.

use tch::{Device, Tensor};

/// A copy that is queued behind the work which computes its values.
#[derive(Default)]
pub struct Readback(Option<Tensor>);

impl Readback {
    /// Starts to copy these tensors, which must all have the same shape, to the host.
    pub fn start(rows: &[Tensor]) -> Self {
        Self((!rows.is_empty()).then(|| {
            let flat = Tensor::stack(rows, 0).flatten(0, -1);
            flat.to_device_(Device::Cpu, flat.kind(), true, false)
        }))
    }

    /// The values are right only if the GPU's queue has been waited for since `start`.
    pub fn finish(self) -> Vec<f64> {
        self.0.map_or(Vec::new(), |flat| Vec::try_from(flat).expect("a flat tensor converts"))
    }
}

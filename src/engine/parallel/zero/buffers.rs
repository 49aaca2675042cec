//! Buffers. Modules change a working copy, which is kept only if the step's update is.

use anyhow::Result;
use tch::Tensor;

use super::Zero;
use crate::engine::probes::Wait;
use crate::protocol::Phase;

impl Zero {
    /// Drops what a skipped, failed or replayed step has written.
    pub fn reset_buffers(&self) {
        for buffer in self.buffers.iter().map(|id| &self.weights[id]) {
            buffer.padded.shallow_clone().copy_(&buffer.master);
        }
    }

    /// Keeps the mean of the replicas' changes. The mean of their values would make a constant drift.
    pub fn keep_buffers(&self) -> Result<()> {
        let buffers = || self.buffers.iter().map(|id| &self.weights[id]);
        if self.grid.replicas == 1 || self.buffers.is_empty() {
            buffers().for_each(|buffer| buffer.master.shallow_clone().copy_(&buffer.padded));
            return Ok(());
        }
        // An infinite constant, as in a mask, has no difference from itself.
        let change =
            |now: &Tensor, before: &Tensor| (now - before).masked_fill(&now.eq_tensor(before), 0);
        let changes: Vec<_> = buffers().map(|it| change(&it.padded, &it.master)).collect();
        let reduce = || self.groups.replicas.all_reduce(&Tensor::cat(&changes, 0))?.finish();
        let mean = self.probes.wait(Wait::Reduce, Phase::Reduce, None, reduce)?
            / f64::from(self.grid.replicas);
        let sizes: Vec<_> = changes.iter().map(|it| it.numel() as i64).collect();
        for (buffer, change) in buffers().zip(mean.split_with_sizes(sizes, 0)) {
            drop(buffer.master.shallow_clone().g_add_(&change));
        }
        Ok(())
    }
}

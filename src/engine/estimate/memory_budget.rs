//! The memory that a run may use, and the refusal of one that cannot fit.

use std::ops::Range;

use super::Estimate;
use crate::config::{Config, DeviceChoice};
use crate::engine::data::Outline;
use crate::engine::ffi::cuda::visible_gpus;
use crate::engine::job::Job;
use crate::engine::parallel::device::gpus_for;
use crate::engine::partition::Partition;
use crate::error::Failure;
use crate::host::resources::available_memory;
use crate::units::bytes;

/// The memory that a rank's process takes besides its tensors.
const PROCESS_BYTES: u64 = 100 << 20;
/// Estimates are scaled by this before a refusal, so that a run that might fit is not refused.
const BENEFIT_OF_DOUBT: f64 = 0.85;

#[derive(Clone, Copy, Debug)]
pub enum MemoryBudget {
    /// A fixed number of bytes for each rank.
    Given(u64),
    /// The number of GPUs, and the bytes of the smallest one in use. Ranks take the GPUs in turn.
    Gpus(u32, u64),
    /// The bytes available on this host, which all its ranks share.
    Host(u64),
}

impl MemoryBudget {
    /// Whether the run would use GPUs, and its memory budget here. Starts no CUDA context.
    pub fn here(config: &Config) -> (bool, Option<Self>) {
        match (config.train.device, Self::gpus(config)) {
            (DeviceChoice::Cuda, budget) | (_, budget @ Some(_)) => (true, budget),
            (_, None) => (false, available_memory().map(Self::Host)),
        }
    }

    fn gpus(config: &Config) -> Option<Self> {
        let gpus = (config.train.device != DeviceChoice::Cpu).then(visible_gpus)?.ok()?;
        let smallest = gpus.iter().take(config.ranks() as usize).map(|gpu| gpu.bytes).min()?;
        Some(Self::Gpus(gpus.len() as u32, smallest))
    }

    pub fn bytes(self) -> u64 {
        let (Self::Given(bytes) | Self::Gpus(_, bytes) | Self::Host(bytes)) = self;
        bytes
    }

    /// How many bytes of this budget these ranks need at once.
    pub fn needed(self, estimate: &Estimate, ranks: Range<u32>) -> u64 {
        let peaks =
            ranks.map(|rank| estimate.stages[(rank / estimate.parallel.data) as usize].bytes.peak);
        match self {
            Self::Given(_) => peaks.max().unwrap_or(0),
            Self::Host(_) => {
                peaks.fold(0, |sum, peak| sum.saturating_add(peak).saturating_add(PROCESS_BYTES))
            }
            Self::Gpus(count, _) => {
                let mut loads = vec![0u64; count as usize];
                for (gpu, peak) in (0..count as usize).cycle().zip(peaks) {
                    loads[gpu] = loads[gpu].saturating_add(peak);
                }
                loads.into_iter().max().unwrap_or(0)
            }
        }
    }

    pub fn fits(self, estimate: &Estimate) -> bool {
        self.needed(estimate, 0..estimate.parallel.data * estimate.parallel.pipeline)
            <= self.bytes()
    }

    pub fn describe(self) -> String {
        match self {
            Self::Given(each) => format!("{} a rank", bytes(each)),
            Self::Gpus(1, each) => format!("this host's GPU of {}", bytes(each)),
            Self::Gpus(count, each) => format!("this host's {count} GPUs of {}", bytes(each)),
            Self::Host(all) => format!("the {} of memory available on this host", bytes(all)),
        }
    }
}

/// Refuses a run whose estimate exceeds the memory here. A custom model has no `outline`.
pub(in crate::engine) fn refuse_if_too_large(
    job: &Job,
    partition: &Partition,
    outline: Option<Outline>,
) -> Result<(), Failure> {
    let (config, gpu) = (&job.config, !gpus_for(&job.config)?.is_empty());
    let estimate = Estimate::new(outline, partition, config, gpu)?;
    let budget = match (gpu, &job.neighbours) {
        (false, _) => available_memory().map(MemoryBudget::Host),
        (true, None) => MemoryBudget::gpus(config),
        // A launcher may show each rank a GPU of its own.
        (true, Some(_)) => {
            MemoryBudget::gpus(config).map(|budget| MemoryBudget::Given(budget.bytes()))
        }
    };
    let ranks = job.neighbours.clone().unwrap_or(0..config.ranks());
    let Some(budget) = budget else { return Ok(()) };
    let (count, needed) = (ranks.len(), budget.needed(&estimate, ranks));
    if needed as f64 * BENEFIT_OF_DOUBT <= budget.bytes() as f64 {
        return Ok(());
    }
    let most = estimate.fullest().bytes;
    let names = ["parameters", "gradients", "optimizer state", "activations"];
    let parts = names.iter().zip([most.params, most.grads, most.optimizer, most.activations]);
    let parts: Vec<_> =
        parts.filter(|it| it.1 > 0).map(|(name, size)| format!("{name} {}", bytes(size))).collect();
    let who =
        if count == 1 { "its rank needs".into() } else { format!("its {count} ranks here need") };
    Err(Failure::usage(format!(
        "the run cannot fit in {}: {who} about {}{}, with a peak of {} on the fullest ({}); {}",
        budget.describe(),
        bytes(needed),
        if gpu { " on one GPU" } else { "" },
        bytes(most.peak),
        parts.join(", "),
        config.memory_remedy(),
    )))
}

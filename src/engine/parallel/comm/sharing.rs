//! Which ranks are on the same GPU. Device numbers cannot tell: under `srun --gpus-per-task=1`
//! every rank has a different GPU, and calls it `cuda:0`.

use std::collections::HashMap;

use anyhow::{Result, bail};
use xxhash_rust::xxh3::xxh3_64;

use super::Group;
use crate::engine::ffi::cuda::Gpu;
use crate::error::Failure;

#[derive(Clone, Copy, Default)]
pub struct GpuSharing {
    /// How many ranks use this rank's GPU or MIG slice, itself included.
    pub ranks_on_own: u64,
    /// Two ranks on one card. NCCL refuses that, and then every rank uses Gloo.
    pub clash: Option<(usize, usize)>,
}

impl GpuSharing {
    pub fn find(world: &Group, gpu: Option<&Gpu>) -> Result<Self> {
        let on_gpu = world.exchange(f64::from(gpu.is_some()))?;
        let first_that = |wanted| on_gpu.iter().position(|&on_gpu| on_gpu == wanted);
        if let (Some(with), Some(without)) = (first_that(1.0), first_that(0.0)) {
            let remedy = "give every rank one, or set train.device = \"cpu\"";
            bail!(Failure::usage(format!(
                "rank {with} has a GPU and rank {without} sees none; {remedy}"
            )));
        }
        let Some(identity) = gpu.map(Gpu::identity).transpose()? else {
            return Ok(Self::default());
        };
        let host = rustix::system::uname();
        // The top 52 bits of a hash fit a float exactly.
        let exchange = |bytes: &[u8]| {
            world.exchange((xxh3_64(&[host.nodename().to_bytes(), bytes].concat()) >> 12) as f64)
        };
        let devices = exchange(&identity.uuid)?;
        let cards = exchange(identity.pci.map(i32::to_le_bytes).as_flattened())?;
        let mut seen = HashMap::new();
        let clash = |(rank, card): (usize, &f64)| Some((seen.insert(card.to_bits(), rank)?, rank));
        Ok(Self {
            ranks_on_own: devices.iter().filter(|&&it| it == devices[world.rank]).count() as u64,
            clash: cards.iter().enumerate().find_map(clash),
        })
    }
}

//! The device that a rank trains on: which it is, how fast it can be, and how much memory is left.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::comm::GpuSharing;
use crate::config::{Config, DeviceChoice, Precision};
use crate::engine::ffi::cuda::{self, Gpu, GpuInfo};
use crate::engine::ffi::{kernels, memory};
use crate::engine::job::{Job, LocalRank};
use crate::error::Failure;
use crate::host::resources::{available_address_space, available_memory, cores, cpu_name};
use crate::plan::peak::peak_flops;
use crate::protocol::{self, PeakOrigin};

/// The GPUs that this process can see, or why it cannot train on them. Only the first `used` GPUs
/// are checked, so that an old card in a later slot is no obstacle.
pub fn usable_gpus(used: usize) -> Result<Vec<GpuInfo>> {
    let Some(version) = cuda::driver_version() else {
        let hidden = std::env::var("CUDA_VISIBLE_DEVICES");
        let hidden = hidden.is_ok_and(|list| list.is_empty() || list.starts_with('-'));
        ensure!(
            hidden || !Path::new("/proc/driver/nvidia/version").exists(),
            "this host has NVIDIA's driver, but its libcuda.so.1 cannot be loaded; in a container, \
             pass the GPUs in (docker run --gpus all)"
        );
        return Ok(Vec::new());
    };
    let gpus = cuda::visible_gpus()?;
    for GpuInfo { name, capability: (major, minor), .. } in gpus.iter().take(used) {
        ensure!(
            (*major, *minor) >= (7, 5),
            "{name} has compute capability {major}.{minor}, and CUDA 13 needs 7.5; choose another \
             GPU with CUDA_VISIBLE_DEVICES"
        );
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            major >= 13,
            "the NVIDIA driver supports CUDA {major}.{minor}, and libtorch needs 13.0; install \
             driver 580 or later"
        );
        ensure!(
            cuda::is_built_in(),
            "this dstop was built against a libtorch without CUDA; build it again with DSTOP_CUDA=1"
        );
    }
    Ok(gpus)
}

/// The GPUs that a run will use on this host; an empty list means the CPU.
pub fn gpus_for(config: &Config) -> Result<Vec<GpuInfo>, Failure> {
    let refuse = |problem| config.error("train.device", problem);
    let or_cpu = "to train on the CPU, set train.device = \"cpu\"";
    if config.train.device == DeviceChoice::Cpu {
        return Ok(Vec::new());
    }
    match usable_gpus(config.ranks() as usize) {
        Err(error) => Err(refuse(format!("the GPU cannot be used: {error:#}. Or, {or_cpu}"))),
        Ok(gpus) if gpus.is_empty() && config.train.device == DeviceChoice::Cuda => {
            let cause = match cuda::driver_version() {
                Some(_) => "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES",
                None => "no NVIDIA driver was found; install one",
            };
            Err(refuse(format!("{cause} or, {or_cpu}")))
        }
        Ok(gpus) => Ok(gpus),
    }
}

/// A run's first log line, which names its device and the backend that joins its ranks.
pub fn device_line(job: &Job) -> Result<String, Failure> {
    let (gpus, ranks) = (gpus_for(&job.config)?, job.config.ranks() as usize);
    let device = match gpus.first() {
        Some(gpu) => format!("cuda ({})", gpu.name),
        None => format!("cpu ({})", cpu_name()),
    };
    let backend = match gpus.len() {
        _ if ranks == 1 => "1 rank, so no backend".into(),
        0 => format!("{ranks} ranks over Gloo"),
        // Under a launcher NCCL is assumed, as each rank may see only its own GPU.
        count if count >= ranks || job.neighbours.is_some() => format!("{ranks} ranks over NCCL"),
        count => format!("{ranks} ranks share {count} GPU(s), {WITHOUT_NCCL}"),
    };
    Ok(format!("training on {device}: {backend}"))
}

const WITHOUT_NCCL: &str = "so they talk over Gloo through host memory, far slower than NCCL";

pub struct Hardware {
    pub device: Device,
    /// The type of weights and activations.
    pub kind: Kind,
    pub gpu: Option<Rc<Gpu>>,
    /// Which ranks share a GPU. `Groups::join` fills this in.
    pub sharing: GpuSharing,
    threads: u32,
    local: LocalRank,
}

impl Hardware {
    /// Sets up the device. Call this before the process makes any tensor that training will hold.
    pub fn open(config: &Config, local: LocalRank) -> Result<Self> {
        let gpus = gpus_for(config)?.len();
        let index = (local.index as usize).checked_rem(gpus);
        let gpu = index.map(Gpu::open).transpose()?.map(Rc::new);
        if gpu.is_none() {
            memory::count_cpu();
            kernels::install()?;
        }
        let threads = config.train.threads.unwrap_or((cores() / local.core_sharers).max(1));
        tch::set_num_threads(threads as i32);
        let kind = match config.train.precision {
            Precision::Fp32 => Kind::Float,
            Precision::Bf16 => Kind::BFloat16,
        };
        let device = index.map_or(Device::Cpu, Device::Cuda);
        Ok(Self { device, kind, gpu, sharing: GpuSharing::default(), threads, local })
    }

    /// A correction of the run's first line, if the ranks of a launcher turn out to share a GPU.
    pub fn backend_correction(&self, job: &Job) -> Option<String> {
        let (first, second) = self.sharing.clash.filter(|_| job.neighbours.is_some())?;
        Some(format!(
            "NCCL is not used after all: ranks {first} and {second} are on one GPU, \
             {WITHOUT_NCCL}; start one rank for each GPU"
        ))
    }

    pub fn describe(&self) -> Result<protocol::Device> {
        let (id, name, threads) = match (&self.gpu, self.device) {
            (Some(gpu), Device::Cuda(index)) => (format!("cuda:{index}"), gpu.name()?, None),
            _ => ("cpu".into(), cpu_name(), Some(self.threads)),
        };
        let listed = peak_flops(&name, if self.kind == Kind::Float { "fp32" } else { "bf16" });
        let (peak, origin) = match listed.filter(|_| self.gpu.is_some()) {
            Some(peak) => (peak, PeakOrigin::Datasheet),
            None => (self.measure_peak(), PeakOrigin::Measured),
        };
        let identity = self.gpu.as_deref().map(Gpu::identity).transpose()?;
        Ok(protocol::Device {
            id,
            uuid: identity.map(|identity| identity.uuid_text()),
            name,
            threads,
            peak_flops: Some(peak as u64),
            peak_origin: Some(origin),
        })
    }

    /// Measures peak FLOP/s as the best of a few matrix products, each too short to be preempted.
    fn measure_peak(&self) -> f64 {
        let (mut size, largest) = if self.gpu.is_some() { (1024, 4096) } else { (128, 512) };
        let (began, mut best) = (Instant::now(), 0.0_f64);
        for round in 0..16 {
            if round > 2 && began.elapsed() > Duration::from_millis(100) {
                break;
            }
            let matrix = Tensor::ones([size, size], (self.kind, self.device));
            let read = |tensor: &Tensor| tensor.double_value(&[0, 0]);
            read(&matrix);
            let start = Instant::now();
            read(&matrix.mm(&matrix));
            let time = start.elapsed();
            best = best.max(2.0 * (size as f64).powi(3) / time.as_secs_f64());
            if time < Duration::from_millis(1) {
                size = largest.min(size * 2);
            }
        }
        // Scale the CPU's peak down when the ranks' threads outnumber the cores.
        let cores_each = f64::from(cores()) / f64::from(self.local.core_sharers * self.threads);
        if self.gpu.is_some() { best } else { best * cores_each.min(1.0) }
    }

    /// The bytes that this rank could still allocate if its neighbours took as many.
    pub fn free_memory(&self) -> Result<Option<u64>> {
        if let Some(gpu) = &self.gpu {
            return Ok(Some(gpu.free_bytes()? / self.sharing.ranks_on_own));
        }
        let share = available_memory().map(|bytes| bytes / u64::from(self.local.count));
        Ok(share.into_iter().chain(available_address_space()).min())
    }
}

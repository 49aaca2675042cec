//! The device that a rank trains on: which it is, how fast it can be, and how much memory is left.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::ffi::cuda::{Gpu, gpu_count, has_driver};
use super::ffi::{kernels, memory};
use crate::config::{Config, DeviceChoice, Precision};
use crate::failure::Failure;
use crate::plan::peak::datasheet_peak;
use crate::protocol::{self, PeakOrigin};

/// The GPUs that a run will use on this host: none means the CPU.
pub fn gpus_for(config: &Config) -> Result<usize, Failure> {
    match config.train.device {
        DeviceChoice::Cpu => Ok(0),
        DeviceChoice::Auto => Ok(gpu_count().unwrap_or(0)),
        DeviceChoice::Cuda => gpu_count().map_err(|error| {
            config.error("train.device", format!("{error:#}; use \"cpu\", or see `dstop doctor`"))
        }),
    }
}

/// Why `auto` fell back to the CPU on a machine that has a driver.
pub fn passed_over_gpu(config: &Config) -> Option<String> {
    let tried = config.train.device == DeviceChoice::Auto && has_driver();
    tried.then(gpu_count)?.err().map(|error| format!("training on the CPU: {error:#}"))
}

pub struct Hardware {
    pub device: Device,
    /// The type of weights and activations.
    pub kind: Kind,
    gpu: Option<Rc<Gpu>>,
    gpus: usize,
    threads: u32,
    local_ranks: u32,
}

impl Hardware {
    /// Must come before this process makes any tensor that training will hold.
    pub fn open(config: &Config, local_rank: u32, local_ranks: u32) -> Result<Self> {
        let gpus = gpus_for(config)?;
        let index = (local_rank as usize).checked_rem(gpus);
        let gpu = index.map(Gpu::open).transpose()?.map(Rc::new);
        if gpu.is_none() {
            memory::count_cpu();
            kernels::install()?;
        }
        let threads = config.train.threads.unwrap_or((cores() / local_ranks).max(1));
        tch::set_num_threads(threads as i32);
        let kind = match config.train.precision {
            Precision::Fp32 => Kind::Float,
            Precision::Bf16 => Kind::BFloat16,
        };
        Ok(Self {
            device: index.map_or(Device::Cpu, Device::Cuda),
            kind,
            gpu,
            gpus,
            threads,
            local_ranks,
        })
    }

    pub fn gpu(&self) -> Option<&Rc<Gpu>> {
        self.gpu.as_ref()
    }

    pub fn has_own_gpu(&self) -> bool {
        self.gpus >= self.local_ranks as usize
    }

    pub fn describe(&self) -> Result<protocol::Device> {
        let (id, name, threads) = match (&self.gpu, self.device) {
            (Some(gpu), Device::Cuda(index)) => (format!("cuda:{index}"), gpu.name()?, None),
            _ => ("cpu".into(), cpu_name(), Some(self.threads)),
        };
        let listed = datasheet_peak(&name, self.kind != Kind::Float);
        let (peak, origin) = match listed.filter(|_| self.gpu.is_some()) {
            Some(peak) => (peak, PeakOrigin::Datasheet),
            None => (self.measure_peak(), PeakOrigin::Measured),
        };
        Ok(protocol::Device {
            id,
            name,
            threads,
            peak_flops: Some(peak as u64),
            peak_origin: Some(origin),
        })
    }

    /// The best of a few matrix products, each short enough to run without being preempted.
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
        // Ranks that outnumber the cores cannot all have one.
        let cores_each = f64::from(cores()) / f64::from(self.local_ranks * self.threads);
        if self.gpu.is_some() { best } else { best * cores_each.min(1.0) }
    }

    /// What this rank could still allocate if its neighbours took as much.
    pub fn room(&self) -> Result<Option<u64>> {
        let ranks = u64::from(self.local_ranks);
        Ok(match &self.gpu {
            Some(gpu) => Some(gpu.free_bytes()? / ranks.div_ceil(self.gpus as u64)),
            None => {
                [host_room().map(|room| room / ranks), address_room()].into_iter().flatten().min()
            }
        })
    }
}

fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    Some(
        text.lines()
            .find_map(|line| line.strip_prefix(name))?
            .trim_start_matches([':', ' ', '\t'])
            .into(),
    )
}

fn number(file: &str, name: &str) -> Option<u64> {
    field(file, name)?.split_whitespace().next()?.parse().ok()
}

fn cpu_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or("CPU".into())
}

/// The host's available memory, or less where a control group of this process allows less.
pub fn host_room() -> Option<u64> {
    let group = format!("/sys/fs/cgroup{}", field("/proc/self/cgroup", "0::").unwrap_or_default());
    let limited = std::path::Path::new(&group).ancestors().filter_map(|dir| {
        let read = |file, name| number(dir.join(file).to_str()?, name);
        // Cached files count as used, but give way.
        Some(read("memory.max", "")?.saturating_sub(read("memory.stat", "anon ")?))
    });
    // Version 1 of control groups; there a container sees its own group at the root.
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| Some(line.split_once(":memory:")?.1));
    let limited = limited.chain([own.unwrap_or_default(), ""].into_iter().filter_map(|group| {
        let read = |name| number(&format!("/sys/fs/cgroup/memory{group}/memory.stat"), name);
        Some(read("hierarchical_memory_limit ")?.saturating_sub(read("total_rss ")?))
    }));
    limited.chain(number("/proc/meminfo", "MemAvailable").map(|kib| kib << 10)).min()
}

/// What `ulimit -v` leaves.
fn address_room() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    Some(limit.saturating_sub(number("/proc/self/status", "VmSize")? << 10))
}

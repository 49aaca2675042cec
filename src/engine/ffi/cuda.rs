//! The CUDA driver through cudarc, and the plug-in that links libtorch_cuda.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaEvent, result, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::c10d::{Backend, Handle, Store, made};
use super::{Error, check, memory};

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuda_plugin.so"));

type Note = unsafe extern "C" fn(*const c_void, i64);

pub fn has_driver() -> bool {
    // SAFETY: it only tries to open the driver's library. Any other call panics without one.
    unsafe { sys::is_culib_present() }
}

/// The number of GPUs, or why there is none.
pub fn gpu_count() -> Result<usize> {
    ensure!(has_driver(), "no NVIDIA driver was found");
    let mut version = 0;
    // SAFETY: it writes one integer, and needs no initialised driver.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
    let (major, minor) = (version / 1000, version % 1000 / 10);
    ensure!(
        major >= 13,
        "the NVIDIA driver supports CUDA {major}.{minor}, and libtorch needs 13.0 (driver 580)"
    );
    let count = CudaContext::device_count().context("the NVIDIA driver did not start")?;
    ensure!(count > 0, "the NVIDIA driver sees no GPU");
    let attribute = |which| -> Result<i32> {
        // SAFETY: the device comes from the driver.
        Ok(unsafe { result::device::get_attribute(result::device::get(0)?, which) }?)
    };
    let major = attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    ensure!(
        (major, minor) >= (7, 5),
        "the GPU has compute capability {major}.{minor}, and CUDA 13 needs 7.5"
    );
    ensure!(
        !PLUGIN.is_empty(),
        "dstop was built against a libtorch without the PyPI wheel's CUDA files"
    );
    Ok(count as usize)
}

pub struct Gpu {
    context: Arc<CudaContext>,
    /// Never unloaded: it has registered kernels and callbacks.
    plugin: &'static Library,
    stream: sys::CUstream,
}

impl Gpu {
    /// Must come before libtorch is first asked about CUDA, as it remembers the answer.
    pub fn open(index: usize) -> Result<Self> {
        let plugin = Box::leak(Box::new(load_plugin().context(
            "libtorch's CUDA libraries did not load; build dstop again with DSTOP_CUDA=1 so that \
             it fetches them, or set train.device = \"cpu\"",
        )?));
        // cudarc and libtorch both use the device's primary context.
        let context = CudaContext::new(index)?;
        // SAFETY: the signature is that of plugin.cpp.
        let stream = unsafe {
            let start = plugin.get::<unsafe extern "C" fn(c_int, Note, *mut Handle) -> Error>(
                b"dstop_cuda_start",
            )?;
            made(|out| start(index as c_int, memory::dstop_memory_note, out))?
        };
        Ok(Self { context, plugin, stream: stream.cast() })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.context.name()?)
    }

    /// Includes what libtorch had cached, which it is made to give back.
    pub fn free_bytes(&self) -> Result<u64> {
        // SAFETY: the signature is that of plugin.cpp.
        unsafe {
            check(self.plugin.get::<unsafe extern "C" fn() -> Error>(b"dstop_cuda_empty_cache")?())
        }?;
        Ok(self.context.mem_get_info()?.0 as u64)
    }

    pub fn nccl(&self, store: &Store, rank: usize, size: usize, one_host: bool) -> Result<Backend> {
        type Make = unsafe extern "C" fn(Handle, c_int, c_int, bool, *mut Handle) -> Error;
        // SAFETY: the signature is that of plugin.cpp, and the store outlives the call.
        unsafe {
            let make = self.plugin.get::<Make>(b"dstop_group_nccl")?;
            made(|out| make(store.0, rank as c_int, size as c_int, one_host, out)).map(Backend)
        }
    }

    /// Returns once all queued work is done.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: libtorch never destroys its streams.
        Ok(unsafe { result::stream::synchronize(self.stream) }?)
    }
}

/// Times the GPU's work by events, which are queued behind it and read afterwards.
pub struct GpuClock {
    gpu: Rc<Gpu>,
    events: Vec<CudaEvent>,
    used: usize,
    failed: Option<anyhow::Error>,
}

impl GpuClock {
    pub fn new(gpu: Rc<Gpu>) -> Self {
        Self { gpu, events: Vec::new(), used: 0, failed: None }
    }

    pub fn restart(&mut self) {
        self.used = 0;
        self.mark();
    }

    /// Never waits. A failure comes out of `intervals_ns`.
    pub fn mark(&mut self) {
        if let Err(error) = self.record() {
            self.failed = Some(error);
        }
    }

    fn record(&mut self) -> Result<()> {
        if self.used == self.events.len() {
            // cudarc's default turns timing off.
            self.events
                .push(self.gpu.context.new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?);
        }
        // SAFETY: libtorch never destroys its streams, and the event is of the same context.
        unsafe { result::event::record(self.events[self.used].cu_event(), self.gpu.stream) }?;
        self.used += 1;
        Ok(())
    }

    /// From each mark to the next.
    pub fn intervals_ns(&mut self) -> Result<Vec<u64>> {
        if let Some(error) = self.failed.take() {
            return Err(error);
        }
        let interval =
            |pair: &[CudaEvent]| Ok((f64::from(pair[0].elapsed_ms(&pair[1])?) * 1e6) as u64);
        self.events[..self.used].windows(2).map(interval).collect()
    }
}

fn load_plugin() -> Result<Library> {
    let mut file = std::fs::File::from(rustix::fs::memfd_create(
        "dstop-cuda",
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    file.write_all(PLUGIN)?;
    // Never closed: the loader knows a library by its path, which another file must not get.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: the library is our own, built against the libtorch that is loaded.
    Ok(unsafe { Library::open(Some(path.as_str()), RTLD_LAZY | RTLD_GLOBAL) }?)
}

//! The CUDA driver through cudarc, and the plug-in that links libtorch_cuda.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, CudaEvent, DriverError, result, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use rustix::fs::{MemfdFlags, memfd_create};

use super::c10d::{Backend, Handle, Store, made};
use super::{Error, check, memory};
use crate::protocol::AllocatorBytes;

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuda_plugin.so"));

/// The plug-in and the index of the GPU that this process has opened.
static OPENED: OnceLock<(&Library, c_int)> = OnceLock::new();

type Note = unsafe extern "C" fn(*const c_void, i64);

/// A GPU as the driver describes it. Asking needs no CUDA context, and so takes no GPU memory.
pub struct GpuInfo {
    pub name: String,
    pub bytes: u64,
    pub capability: (i32, i32),
}

/// Mirrors `GpuIdentity` in plugin.cpp.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GpuIdentity {
    /// The device's UUID. Each MIG slice has its own.
    pub uuid: [u8; 16],
    /// The domain, bus and device. The MIG slices of a card share them.
    pub pci: [c_int; 3],
}

impl GpuIdentity {
    /// The UUID as torch and `nvidia-smi` print it, without the latter's prefix.
    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-")
    }
}

pub fn is_built_in() -> bool {
    !PLUGIN.is_empty()
}

/// The CUDA version that the driver supports, as 13000 for 13.0; `None` without its library.
pub fn driver_version() -> Option<i32> {
    let mut version = 0;
    // SAFETY: the first call only tries to open the library; any other panics without it. The
    // second writes one integer, and needs no initialised driver.
    let known = unsafe {
        sys::is_culib_present() && sys::cuDriverGetVersion(&raw mut version).result().is_ok()
    };
    known.then_some(version)
}

/// The GPUs and MIG slices that this process may use. The driver applies CUDA_VISIBLE_DEVICES.
pub fn visible_gpus() -> Result<Vec<GpuInfo>> {
    use sys::CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    };
    use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};

    let count = match driver_version().map(|_| CudaContext::device_count()) {
        None | Some(Err(DriverError(CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY))) => 0,
        Some(count) => count.context("the NVIDIA driver did not start")?,
    };
    let describe = |index| {
        let device = result::device::get(index)?;
        // SAFETY: the device comes from the driver.
        let (bytes, major, minor) = unsafe {
            let attribute = |which| result::device::get_attribute(device, which);
            (result::device::total_mem(device)?, attribute(MAJOR)?, attribute(MINOR)?)
        };
        let name = result::device::get_name(device)?;
        Ok(GpuInfo { name, bytes: bytes as u64, capability: (major, minor) })
    };
    (0..count).map(describe).collect()
}

/// What libtorch's allocator holds on this process's GPU, if it has one.
pub fn allocator_bytes() -> Option<AllocatorBytes> {
    let (&(plugin, index), mut figures) = (OPENED.get()?, [0; 4]);
    // SAFETY: the signature is that of plugin.cpp, which writes four numbers.
    unsafe {
        type Read = unsafe extern "C" fn(c_int, *mut u64) -> Error;
        let read = plugin.get::<Read>(b"dstop_cuda_allocator_bytes").ok()?;
        check(read(index, figures.as_mut_ptr())).ok()?;
    }
    let [allocated, peak, reserved, capacity] = figures;
    Some(AllocatorBytes { allocated, peak, reserved, capacity })
}

pub struct Gpu {
    context: Arc<CudaContext>,
    /// The plug-in, which is never unloaded because it has registered kernels and callbacks.
    plugin: &'static Library,
    stream: sys::CUstream,
}

impl Gpu {
    /// Opens a GPU. Call this before libtorch is first asked about CUDA, as it caches the answer.
    pub fn open(index: usize) -> Result<Self> {
        let plugin: &Library = Box::leak(Box::new(load_plugin().context(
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
        _ = OPENED.set((plugin, index as c_int));
        Ok(Self { context, plugin, stream: stream.cast() })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.context.name()?)
    }

    pub fn identity(&self) -> Result<GpuIdentity> {
        let mut identity = GpuIdentity::default();
        // SAFETY: the signature is that of plugin.cpp, which fills the struct.
        unsafe {
            type Identify = unsafe extern "C" fn(*mut GpuIdentity) -> Error;
            check(self.plugin.get::<Identify>(b"dstop_cuda_identity")?(&raw mut identity))?;
        }
        Ok(identity)
    }

    /// The GPU's free memory, after libtorch has been made to release its cache.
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

    /// Queues an event without waiting. A failure is reported later, by `ns_between`.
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

    /// The time between two marks, counted from the restart. The GPU must have passed both.
    pub fn ns_between(&mut self, first: usize, last: usize) -> Result<u64> {
        if let Some(error) = self.failed.take() {
            return Err(error);
        }
        let (first, last) = (self.events[first].cu_event(), self.events[last].cu_event());
        // SAFETY: both events are alive. Unlike cudarc's safe call, this one never waits.
        Ok((f64::from(unsafe { result::event::elapsed(first, last) }?) * 1e6) as u64)
    }
}

fn load_plugin() -> Result<Library> {
    let mut file = std::fs::File::from(memfd_create("dstop-cuda", MemfdFlags::CLOEXEC)?);
    file.write_all(PLUGIN)?;
    // Leak the descriptor: the loader identifies a library by its path, so it must not be reused.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: the library is our own, built against the libtorch that is loaded.
    Ok(unsafe { Library::open(Some(path.as_str()), RTLD_LAZY | RTLD_GLOBAL) }?)
}

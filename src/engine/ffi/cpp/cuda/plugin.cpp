// Everything that links libtorch_cuda. This plug-in is loaded only where a driver exists, since it
// costs each process 340 MiB.
#define USE_C10D_NCCL

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "c10d.h"

namespace allocator = c10::cuda::CUDACachingAllocator;

// cuDNN opens NVRTC by name as it runs, and finds the wheel's copy only if that is already loaded.
static void load_runtime_compiler() {
  Dl_info c10_cuda;
  if (!dladdr(reinterpret_cast<void*>(&c10::cuda::device_count), &c10_cuda)) return;
  const std::string file = c10_cuda.dli_fname;
  const std::string folder = file.substr(0, file.rfind('/')) + "/../../nvidia/cu13/lib/";
  for (const char* name : {"libnvrtc-builtins.so.13.0", "libnvrtc.so.13"}) {
    dlopen((folder + name).c_str(), RTLD_LAZY | RTLD_GLOBAL);
  }
}

// Mirrors `GpuIdentity` in cuda.rs.
struct GpuIdentity {
  char uuid[16];
  int pci[3];
};

extern "C" {

// Makes the GPU this thread's device, and gives the stream on which libtorch will queue work.
Error dstop_cuda_start(int index, NoteAllocation note, void** stream) {
  return guarded([&] {
    load_runtime_compiler();
    // Prefer libtorch's flash attention to cuDNN's, which compiles kernels at run time.
    at::globalContext().setSDPUseCuDNN(false);
    // cuDNN would round fp32 convolutions to TF32, which has less precision and another peak rate.
    at::globalContext().setAllowTF32CuDNN(false);
    at::globalContext().lazyInitDevice(c10::DeviceType::CUDA);
    c10::cuda::set_device(index);
    *stream = c10::cuda::getCurrentCUDAStream(index).stream();
    allocator::attachAllocatorTraceTracker([note](const auto& entry) {
      using Entry = std::decay_t<decltype(entry)>;
      const auto* address = reinterpret_cast<const void*>(entry.addr_);
      const auto size = static_cast<int64_t>(entry.size_);
      if (entry.action_ == Entry::ALLOC) note(address, size);
      if (entry.action_ == Entry::FREE_REQUESTED) note(address, -size);
    });
  });
}

Error dstop_cuda_identity(GpuIdentity* out) {
  return guarded([&] {
    const auto& gpu = *at::cuda::getCurrentDeviceProperties();
    *out = {{}, {gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID}};
    std::memcpy(out->uuid, gpu.uuid.bytes, sizeof out->uuid);
  });
}

// Gives the fields of `AllocatorBytes`, in order. They are the host's own counts, so nothing waits.
Error dstop_cuda_allocator_bytes(int index, uint64_t* out) {
  return guarded([&] {
    const auto stats = allocator::getDeviceStats(index);
    out[0] = stats.allocated_bytes[0].current;
    out[1] = stats.allocated_bytes[0].peak;
    out[2] = stats.reserved_bytes[0].current;
    out[3] = at::cuda::getDeviceProperties(index)->totalGlobalMem;
  });
}

Error dstop_cuda_empty_cache() {
  return guarded([] { allocator::emptyCache(); });
}

Error dstop_group_nccl(Store* store, int rank, int size, bool one_host, Group** out) {
  return guarded([&] {
    if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = kCollectiveTimeout;
    *out = new Group(c10::make_intrusive<c10d::ProcessGroupNCCL>(*store, rank, size, options));
  });
}
}

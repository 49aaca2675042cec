// Everything that links libtorch_cuda. Loaded only where a driver exists, since it costs each
// process 340 MiB.
#define USE_C10D_NCCL

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "c10d.h"

namespace allocator = c10::cuda::CUDACachingAllocator;

extern "C" {

// Makes the GPU this thread's device, and gives the stream on which libtorch will queue work.
Error dstop_cuda_start(int index, NoteAllocation note, void** stream) {
  return guarded([&] {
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

Error dstop_cuda_empty_cache() {
  return guarded([] { allocator::emptyCache(); });
}

Error dstop_group_nccl(Store* store, int rank, int size, bool one_host, Group** out) {
  return guarded([&] {
    if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = kPatience;
    *out = new Group(c10::make_intrusive<c10d::ProcessGroupNCCL>(*store, rank, size, options));
  });
}
}

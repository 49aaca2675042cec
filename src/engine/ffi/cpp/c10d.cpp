// libtorch's stores and process groups.
#define USE_C10D_GLOO

#include <sched.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "c10d.h"

using c10d::ProcessGroupGloo;

// The headers in gloo/ are stand-ins, so check that these classes have their real sizes.
static_assert(sizeof(ProcessGroupGloo) == 0x1e8 && sizeof(ProcessGroupGloo::Options) == 0xb0);

// Mirrors `Operation` in c10d.rs.
enum class Operation : int { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Send, Receive };

static Work start(c10d::Backend& group, Operation operation, at::Tensor output, at::Tensor input, int peer) {
  std::vector<at::Tensor> outputs{output};
  std::vector<int64_t> even;
  switch (operation) {
    case Operation::AllReduce: return group.allreduce(outputs);
    case Operation::AllGather: return group._allgather_base(output, input);
    case Operation::ReduceScatter: return group._reduce_scatter_base(output, input);
    case Operation::AllToAll: return group.alltoall_base(output, input, even, even);
    case Operation::Broadcast: {
      c10d::BroadcastOptions options;
      options.rootRank = peer;
      return group.broadcast(outputs, options);
    }
    case Operation::Send: return group.send(outputs, peer, 0);
    case Operation::Receive: return group.recv(outputs, peer, 0);
  }
  throw std::invalid_argument("unknown collective");
}

// Threads started while this guard lives do not preempt others when they wake. Gloo's network thread
// spins on a lock that a sender holds, so one that preempts its sender wastes a whole time slice.
struct BatchSchedulingGuard {
  const bool ordinary = sched_getscheduler(0) == SCHED_OTHER;
  const sched_param no_priority{};

  BatchSchedulingGuard() {
    if (ordinary) sched_setscheduler(0, SCHED_BATCH, &no_priority);
  }

  ~BatchSchedulingGuard() {
    if (ordinary) sched_setscheduler(0, SCHED_OTHER, &no_priority);
  }
};

extern "C" {

Error dstop_store_file(const char* path, Store** out) {
  // With a worker count of -1 no rank removes the file, which is left to the supervisor.
  return guarded([&] { *out = new Store(c10::make_intrusive<c10d::FileStore>(path, -1)); });
}

Error dstop_store_tcp(const char* host, uint16_t port, int listener, int64_t timeout_ms, Store** out) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = listener >= 0;
    if (options.isServer) options.masterListenFd = listener;
    options.waitWorkers = false;
    options.timeout = std::chrono::milliseconds(timeout_ms);
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
  });
}

Error dstop_store_within(Store* store, const char* prefix, Store** out) {
  return guarded([&] { *out = new Store(c10::make_intrusive<c10d::PrefixStore>(prefix, *store)); });
}

Error dstop_store_set(Store* store, const char* key, const uint8_t* value, size_t size) {
  return guarded([&] { (*store)->set(key, std::vector<uint8_t>(value, value + size)); });
}

Error dstop_store_get(Store* store, const char* key, void* out, void (*keep)(void*, const uint8_t*, size_t)) {
  return guarded([&] {
    if (!(*store)->check({key})) return;
    const auto value = (*store)->get(key);
    keep(out, value.data(), value.size());
  });
}

void dstop_store_free(Store* store) { delete store; }

// Makes a Gloo group, which listens on the interface if one is named, or else on the address.
Error dstop_group_gloo(Store* store, int rank, int size, const char* interface, const char* address, Group** out) {
  return guarded([&] {
    const BatchSchedulingGuard batch_scheduling;
    auto options = ProcessGroupGloo::Options::create(kCollectiveTimeout);
    options->devices.push_back(*interface ? ProcessGroupGloo::createDeviceForInterface(interface)
                                          : ProcessGroupGloo::createDeviceForHostname(address));
    *out = new Group(c10::make_intrusive<ProcessGroupGloo>(*store, rank, size, options));
  });
}

Error dstop_group_start(Group* group, Operation operation, const at::Tensor* output, const at::Tensor* input,
                        int peer, Work** out) {
  return guarded([&] { *out = new Work(start(**group, operation, *output, *input, peer)); });
}

Error dstop_work_finish(Work* work) {
  const std::unique_ptr<Work> owned(work);
  return guarded([&] { (*work)->wait(); });
}
}

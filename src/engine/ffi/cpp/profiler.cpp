// libtorch's profiler, Kineto, with the FLOPs of each operator that it sees.
#include <ATen/record_function.h>
#include <kineto/ActivityType.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <optional>
#include <string_view>

#include "flops.h"
#include "shim.h"

// These mirror `EventKind` and `RawEvent` in profiler.rs.
enum class EventKind : uint8_t { Operator, Launch, Kernel, Copy };

struct RawEvent {
  const char* name;
  EventKind kind;
  uint64_t start_ns, time_ns, id, operator_id;
};

struct Sink {
  void* context;
  void (*event)(void* context, const RawEvent* event);
  void (*flops)(void* context, uint64_t flops, bool uncounted);
};

namespace {

namespace kineto = torch::autograd::profiler;
using torch::profiler::impl::ActivityType;

// What each outermost operator added to the counter, in order.
thread_local std::vector<FlopCounter> operators;
thread_local const at::RecordFunction* outermost = nullptr;
thread_local at::CallbackHandle callback = 0;

// NCCL launches its kernels under the second name.
bool is_operator(std::string_view name) { return name.substr(0, 6) == "aten::" || name == "record_param_comms"; }

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
  // Gloo's threads inherit the callback, but not its handle.
  if (callback && !outermost && is_operator(record.name())) {
    outermost = &record;
    operators.push_back(flop_counter);
  }
  return nullptr;
}

void leave(const at::RecordFunction& record, at::ObserverContext*) {
  if (outermost != &record) return;
  auto& counted = operators.back();
  counted = {flop_counter.flops - counted.flops, flop_counter.uncounted - counted.uncounted, 0};
  outermost = nullptr;
}

std::optional<EventKind> kind_of(const kineto::KinetoEvent& event, std::string_view name) {
  using Type = libkineto::ActivityType;
  switch (static_cast<Type>(event.activityType())) {
    case Type::CPU_OP:
      if (event.startThreadId() != at::RecordFunction::currentThreadId() || !is_operator(name)) return {};
      return EventKind::Operator;
    case Type::CUDA_RUNTIME:
    case Type::CUDA_DRIVER:
      return EventKind::Launch;
    case Type::CONCURRENT_KERNEL:
      return EventKind::Kernel;
    case Type::GPU_MEMCPY:
    case Type::GPU_MEMSET:
      return EventKind::Copy;
    default:
      return {};
  }
}

}  // namespace

extern "C" {

Error dstop_profiler_start(bool on_gpu) {
  return guarded([&] {
    const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO);
    std::set<ActivityType> activities{ActivityType::CPU};
    if (on_gpu) activities.insert(ActivityType::CUDA);
    kineto::prepareProfiler(config, activities);
    kineto::enableProfiler(config, activities, {at::RecordScope::FUNCTION});
    operators.clear();
    outermost = nullptr;
    callback = at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
  });
}

size_t dstop_profiler_operators() { return operators.size(); }

// Does not wait for the GPU, so kernels that have not ended are lost.
Error dstop_profiler_stop(Sink sink) {
  return guarded([&] {
    at::removeCallback(std::exchange(callback, 0));
    const auto result = kineto::disableProfiler();
    for (const auto& counted : std::exchange(operators, {})) {
      sink.flops(sink.context, counted.flops, counted.uncounted > 0);
    }
    if (!result) return;
    for (const auto& event : result->events()) {
      const std::string name = event.name();
      const auto kind = kind_of(event, name);
      if (!kind) continue;
      const RawEvent raw{name.c_str(),          *kind,
                         event.startNs(),       event.durationNs(),
                         event.correlationId(), event.linkedCorrelationId()};
      sink.event(sink.context, &raw);
    }
  });
}
}

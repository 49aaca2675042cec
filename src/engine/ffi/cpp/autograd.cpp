// The backward pass, and ways to watch it and the operations that run.
#include <ATen/SequenceNumber.h>
#include <ATen/ops/isfinite.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <chrono>

#include "flops.h"
#include "shim.h"

// Mirrors `Callbacks` in autograd.rs.
struct Callbacks {
  void (*node)(uint64_t sequence);
  void (*op)(const char* name, uint64_t flops, bool uncounted, uint64_t time_ns);
  void (*gradient)(uint32_t module, const at::Tensor* gradient);
  void (*bad_node)(uint64_t sequence);
};

namespace {

using Clock = std::chrono::steady_clock;
using torch::autograd::Node;
using torch::autograd::variable_list;

Callbacks callbacks;
thread_local at::CallbackHandle op_callback = 0;

struct OpenOp {
  const at::RecordFunction* record = nullptr;
  FlopCounter counter;
  Clock::time_point start;
};
thread_local OpenOp open_op;

// Reports that a backward node starts. A RecordFunction callback could do that too, but autograd
// copies those for every node that it runs.
struct NodeStartHook final : torch::autograd::FunctionPreHook {
  const uint64_t sequence;

  explicit NodeStartHook(const Node& node) : sequence(node.sequence_nr()) {}

  variable_list operator()(const variable_list& gradients) override {
    callbacks.node(sequence);
    return gradients;
  }
};

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& record) {
  if (!open_op.record && strncmp(record.name(), "aten::", 6) == 0) open_op = {&record, flop_counter, Clock::now()};
  return nullptr;
}

void leave_op(const at::RecordFunction& record, at::ObserverContext*) {
  if (open_op.record != &record) return;
  callbacks.op(record.name() + 6, flop_counter.flops - open_op.counter.flops,
              flop_counter.uncounted != open_op.counter.uncounted,
              std::chrono::nanoseconds(Clock::now() - open_op.start).count());
  open_op.record = nullptr;
}

bool all_finite(const variable_list& tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [](const at::Tensor& tensor) {
    return !tensor.defined() || at::isfinite(tensor).all().item<bool>();
  });
}

}  // namespace

extern "C" {

void dstop_set_callbacks(Callbacks given) { callbacks = given; }

Error dstop_backward(Tensors outputs, Tensors gradients) {
  return guarded([&] {
    // Run backward on this thread even for a GPU, because the probes' state is thread-local.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    torch::autograd::backward(outputs.vector(), gradients.vector());
  });
}

// Moves a leaf's gradient out. Returns null if it has none.
at::Tensor* dstop_take_gradient(const at::Tensor* leaf) {
  auto& gradient = leaf->mutable_grad();
  return gradient.defined() ? new at::Tensor(std::exchange(gradient, at::Tensor())) : nullptr;
}

uint64_t dstop_next_sequence() { return at::sequence_number::peek(); }

void dstop_watch_ops(bool on) {
  open_op.record = nullptr;
  if (on && !op_callback) {
    op_callback = at::addThreadLocalCallback(
        at::RecordFunctionCallback(enter_op, leave_op).scopes({at::RecordScope::FUNCTION}));
  }
  if (!on && op_callback) at::removeCallback(std::exchange(op_callback, 0));
}

Error dstop_watch_gradient(const at::Tensor* output, uint32_t module) {
  return guarded([&] {
    // A hook on a leaf could outlive the step; a hook on a node is freed with the graph.
    if (!output->grad_fn()) return;
    output->register_hook([module](const at::Tensor& gradient) {
      if (gradient.defined()) callbacks.gradient(module, &gradient);
    });
  });
}

Error dstop_watch_graph(Tensors outputs, bool check_values) {
  return guarded([&] {
    c10::SmallVector<Node*, 32> unseen;
    for (const auto& output : outputs.vector()) unseen.push_back(output.grad_fn().get());
    while (!unseen.empty()) {
      Node* node = unseen.pop_back_val();
      // AccumulateGrad has no edges, so its time goes to the module that made the gradient. Only
      // this loop adds pre-hooks, so a node that has one has been visited.
      if (!node || node->num_outputs() == 0 || !node->pre_hooks().empty()) continue;
      node->add_pre_hook(std::make_unique<NodeStartHook>(*node));
      if (check_values) {
        node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
            [sequence = node->sequence_nr()](const variable_list& results, const variable_list&) {
              if (!all_finite(results)) callbacks.bad_node(sequence);
              return results;
            }));
      }
      for (const auto& edge : node->next_edges()) unseen.push_back(edge.function.get());
    }
  });
}
}

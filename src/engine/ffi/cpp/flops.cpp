// Counts FLOPs in the dispatcher.
//
// Kernels for the few heavy operations sit on a dispatch key that libtorch leaves unused. It lies
// below autograd, so it sees backward operations and every spelling after decomposition. All other
// operations fall through at no cost, which a RecordFunction callback with inputs cannot offer.
#include "flops.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/constant_pad_nd_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <vector>

#include "shim.h"

thread_local FlopCounter flop_counter;

namespace {

constexpr auto kKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

using Arguments = c10::ArrayRef<c10::IValue>;
// Gives an operation's FLOPs, or -1 if they are unknown. It gets the results too, since
// a convolution's work follows from its output.
using Formula = int64_t (*)(Arguments inputs, Arguments results);

void add_to_counter(int64_t flops) { flops < 0 ? ++flop_counter.uncounted : flop_counter.flops += flops; }

bool is_sparse(const at::Tensor& tensor) {
  return tensor.is_sparse() || tensor.unsafeGetTensorImpl()->is_sparse_compressed();
}

int64_t stored_values(const at::Tensor& tensor) {
  if (!is_sparse(tensor)) return tensor.numel();
  return (tensor.is_sparse() ? tensor._values() : tensor.values()).numel();
}

// The FLOPs of [.., m, k] × [.., k, n], where the right operand may also be a vector. Only the stored
// values of a sparse operand take part, and the work of two such operands depends on their patterns.
int64_t product_of(const at::Tensor& left, const at::Tensor& right) {
  if (is_sparse(right)) return is_sparse(left) ? -1 : 2 * (left.dim() > 1 ? left.size(-2) : 1) * stored_values(right);
  return 2 * stored_values(left) * (right.dim() > 1 ? right.size(-1) : 1);
}

template <size_t first>
int64_t product(Arguments inputs, Arguments) {
  return product_of(inputs[first].toTensor(), inputs[first + 1].toTensor());
}

int64_t outer_product(Arguments, Arguments results) { return 2 * results[0].toTensor().numel(); }

// In a grouped product, an operand with two dimensions holds all the groups side by side.
int64_t grouped_product(Arguments inputs, Arguments) {
  const auto &left = inputs[0].toTensor(), &right = inputs[1].toTensor();
  return right.dim() == 2 ? 2 * left.size(-2) * left.size(-1) * right.size(-1) : product_of(left, right);
}

// Before CUDA's flash attention, libtorch pads the heads to a multiple of 8. The padding is not the
// model's work, so each padded tensor's true width is kept for as long as its storage lives.
struct PaddedHeads {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t width;
};
thread_local std::vector<PaddedHeads> padded_heads;

at::Tensor note_padding(c10::DispatchKeySet keys, const at::Tensor& input, c10::SymIntArrayRef pad,
                        const at::Scalar& value) {
  at::Tensor result = at::_ops::constant_pad_nd::redispatch(keys & kBelow, input, pad, value);
  if (input.is_cuda() && input.dim() == 4 && pad.size() == 2 && pad[0] == 0 &&
      result.size(-1) == (input.size(-1) + 7) / 8 * 8) {
    const auto is_freed = [](const PaddedHeads& padded) { return padded.storage.expired(); };
    padded_heads.erase(std::remove_if(padded_heads.begin(), padded_heads.end(), is_freed), padded_heads.end());
    padded_heads.push_back({result.storage().getWeakStorageImpl(), input.size(-1)});
  }
  return result;
}

int64_t head_width(const at::Tensor& heads) {
  for (const auto& padded : padded_heads) {
    if (padded.storage._unsafe_get_target() == heads.storage().unsafeGetStorageImpl()) return padded.width;
  }
  return heads.size(-1);
}

// Query, key and value are [batch, heads, length, width]; grouped-query attention costs the same.
template <size_t first, int passes>
int64_t attention(Arguments inputs, Arguments) {
  const auto& query = inputs[first].toTensor();
  const auto& value = inputs[first + 2].toTensor();
  const int64_t rows = c10::multiply_integers(query.sizes().slice(0, query.dim() - 1));
  return passes * 2 * rows * value.size(-2) * (head_width(query) + head_width(value));
}

// Each position of the output (of the input, when transposed) meets the whole weight once.
int64_t convolve(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output, bool transposed) {
  const auto& swept = transposed ? input : output;
  return 2 * swept.size(0) * c10::multiply_integers(swept.sizes().slice(2)) * weight.numel();
}

int64_t convolution(Arguments inputs, Arguments results) {
  return convolve(inputs[0].toTensor(), inputs[1].toTensor(), results[0].toTensor(), inputs[6].toBool());
}

int64_t convolution_backward(Arguments inputs, Arguments) {
  const auto wanted = inputs[10].toBoolList();
  return (int{wanted[0]} + int{wanted[1]}) *
         convolve(inputs[1].toTensor(), inputs[2].toTensor(), inputs[0].toTensor(), inputs[7].toBool());
}

template <Formula formula>
void count(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  const auto& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const c10::SmallVector<c10::IValue, 12> inputs(arguments.begin(), arguments.end());
  const auto before = Clock::now();
  {
    // Count only the outermost operation, since a convolution may run as a matrix product.
    const c10::impl::ExcludeDispatchKeyGuard outermost(kKey);
    op.redispatchBoxed(keys & kBelow, stack);
  }
  const auto after = Clock::now();
  add_to_counter(formula(inputs, torch::jit::last(*stack, schema.returns().size())));
  flop_counter.cost_ns += std::chrono::nanoseconds((before - start) + (Clock::now() - after)).count();
}

// Counts mm and addmm without boxing their arguments, which would be most of the cost of counting.
template <typename Op, size_t first, typename Schema = typename Op::schema>
struct Unboxed;

template <typename Op, size_t first, typename Result, typename... Inputs>
struct Unboxed<Op, first, Result(Inputs...)> {
  static Result count(c10::DispatchKeySet keys, Inputs... inputs) {
    const c10::impl::ExcludeDispatchKeyGuard outermost(kKey);
    Result result = Op::redispatch(keys & kBelow, inputs...);
    const auto all = std::tie(inputs...);
    add_to_counter(product_of(std::get<first>(all), std::get<first + 1>(all)));
    return result;
  }
};

int64_t no_formula(Arguments, Arguments) { return -1; }

template <Formula formula>
void add(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<&count<formula>>());
}

void register_kernels() {
  (new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFallthrough());
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  aten.impl("constant_pad_nd", TORCH_FN(note_padding));
  aten.impl("mm", TORCH_FN((Unboxed<at::_ops::mm, 0>::count)));
  aten.impl("addmm", TORCH_FN((Unboxed<at::_ops::addmm, 1>::count)));
  aten.impl("addmm_", TORCH_FN((Unboxed<at::_ops::addmm_, 1>::count)));
  add<product<0>>(aten, {"mm.out", "bmm", "bmm.out", "mv", "mv.out", "dot", "dot.out", "vdot", "_int_mm",
                         "_scaled_mm"});
  add<product<1>>(aten, {"addmm.out", "_addmm_activation", "baddbmm", "baddbmm_", "baddbmm.out", "addbmm", "addbmm_",
                         "addbmm.out", "addmv", "addmv_", "addmv.out", "_sparse_addmm"});
  add<outer_product>(aten, {"addr", "addr_", "addr.out"});
  add<grouped_product>(aten, {"_grouped_mm"});
  add<convolution>(aten, {"convolution"});
  add<convolution_backward>(aten, {"convolution_backward"});
  add<attention<0, 1>>(aten, {"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention",
                              "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"});
  add<attention<1, 2>>(
      aten, {"_scaled_dot_product_flash_attention_for_cpu_backward", "_scaled_dot_product_flash_attention_backward",
             "_scaled_dot_product_efficient_attention_backward", "_scaled_dot_product_cudnn_attention_backward"});
  add<no_formula>(aten, {"_cdist_forward", "_cdist_backward", "_fft_c2c", "_fft_c2r", "_fft_r2c", "_linalg_svd",
                         "_linalg_eigh", "_linalg_solve_ex", "linalg_inv_ex", "linalg_cholesky_ex", "linalg_qr",
                         "linalg_solve_triangular", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "_cudnn_rnn",
                         "_cudnn_rnn_backward", "_sparse_sparse_matmul"});
}

}  // namespace

extern "C" {

Error dstop_flops_count(bool on) {
  return guarded([&] {
    static std::once_flag registered;
    if (on) std::call_once(registered, register_kernels);
    c10::impl::tls_set_dispatch_key_included(kKey, on);
  });
}

FlopCounter dstop_flops_read() { return flop_counter; }
}

// A faster CPU kernel for GELU's tanh form, where libtorch's takes a seventh of a small GPT-2's step.
//
// x/2 · (1 + tanh u) is x · sigmoid(2u), which needs one exponential and one division.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/ops/gelu_backward_cpu_dispatch.h>
#include <ATen/ops/gelu_cpu_dispatch.h>

#include "vectors.h"

#pragma GCC push_options
DSTOP_TARGET

namespace {

// 2u = x · (kLinear + kCubic · x²)
constexpr float kLinear = 1.5957691216057308f;
constexpr float kCubic = kLinear * 0.044715f;

struct Sigmoid {
  Floats value, complement;

  explicit Sigmoid(Floats x) {
    const Floats z = x * (kLinear + kCubic * x * x);
    const Floats small = exp_or_zero(z < 0 ? z : -z);
    const Floats high = 1 / (1 + small), low = small * high;
    value = z < 0 ? low : high;
    complement = z < 0 ? high : low;
  }
};

inline Floats forward(Floats x, Floats) { return x * Sigmoid(x).value; }

inline Floats backward(Floats x, Floats gradient) {
  const Sigmoid s(x);
  return gradient * s.value * (1 + x * s.complement * (kLinear + 3 * kCubic * x * x));
}

template <Floats formula(Floats, Floats)>
[[gnu::always_inline]] inline void lanes(float* out, const float* x, const float* gradient, int64_t count) {
  Floats a{}, b{};
  memcpy(&a, x, 4 * count);
  memcpy(&b, gradient, 4 * count);
  const Floats result = formula(a, b);
  memcpy(out, &result, 4 * count);
}

// The last few elements take the vector path too, so that no bit depends on how threads split the work.
template <Floats formula(Floats, Floats)>
void run(float* out, const float* x, const float* gradient, int64_t count) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) lanes<formula>(out + i, x + i, gradient + i, kLanes);
  if (i < count) lanes<formula>(out + i, x + i, gradient + i, count - i);
}

void (*const kForward)(float*, const float*, const float*, int64_t) = run<forward>;
void (*const kBackward)(float*, const float*, const float*, int64_t) = run<backward>;

}  // namespace

#pragma GCC pop_options

namespace {

bool is_supported(const at::Tensor& tensor, std::string_view approximate) {
  return approximate == "tanh" && tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
}

at::Tensor apply(decltype(kForward) kernel, const at::Tensor& x, const at::Tensor& gradient) {
  at::Tensor out;
  auto iterator = at::TensorIterator::binary_op(out, x, gradient);
  iterator.for_each([kernel](char** data, const int64_t*, int64_t count) {
    const auto floats = reinterpret_cast<float**>(data);
    kernel(floats[0], floats[1], floats[2], count);
  });
  return iterator.output();
}

at::Tensor gelu(const at::Tensor& x, std::string_view approximate) {
  return is_supported(x, approximate) ? apply(kForward, x, x) : at::cpu::gelu(x, approximate);
}

at::Tensor gelu_backward(const at::Tensor& gradient, const at::Tensor& x, std::string_view approximate) {
  const bool supported =
      is_supported(x, approximate) && is_supported(gradient, approximate) && x.sizes() == gradient.sizes();
  return supported ? apply(kBackward, x, gradient) : at::cpu::gelu_backward(gradient, x, approximate);
}

void replace_gelu(torch::Library& aten) {
  aten.impl("gelu", gelu);
  aten.impl("gelu_backward", gelu_backward);
}

}  // namespace

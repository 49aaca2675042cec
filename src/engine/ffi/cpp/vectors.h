// The vectors of dstop's own CPU kernels. The file that includes this one defines their width as
// DSTOP_LANES, and their instruction set as the pragma DSTOP_TARGET.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cstring>

#pragma GCC push_options
DSTOP_TARGET

namespace {

constexpr int64_t kLanes = DSTOP_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats load(const float* from) {
  Floats values;
  memcpy(&values, from, sizeof values);
  return values;
}

inline void store(float* to, Floats values) { memcpy(to, &values, sizeof values); }

// eˣ = 2ⁿ · eʳ with |r| ≤ ln 2 / 2, and eʳ by its series, which is then right to fp32's last bit.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 12582912;  // Adding 1.5 · 2²³ leaves n in the low bits.
  const Floats shifted = x * 1.4426950408889634f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = r * (1.f / 5040) + 1.f / 720;
#pragma GCC unroll 6
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) sum = sum * r + term;
  return sum * (Floats)(((Ints)shifted + 127) << 23);
}

// eˣ for x ≤ 0, but 0 where it is so small that a product with it could be a slow denormal.
inline Floats exp_or_zero(Floats x) { return x < -40 ? Floats{} : exponential(x); }

}  // namespace

#pragma GCC pop_options

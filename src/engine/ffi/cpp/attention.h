// A faster CPU kernel for causal attention over short sequences, where libtorch's computes the
// masked scores too, in matrix products that are too small to be efficient.
//
// Sixteen queries are taken at a time, one in each lane, so a softmax never looks across lanes.
#pragma once

#include "vectors.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <utility>

namespace {

constexpr int64_t kBlock = 16, kVectors = kBlock / kLanes;
// The most tokens for this kernel. Beyond it libtorch's products are efficient, and skip most masked scores.
constexpr int64_t kLongest = 512;

// One head of a tensor of [batch, heads, tokens, width].
struct Rows {
  float* first;
  int64_t stride;
};

// One head of keys and values, and one of the heads of queries that share it.
struct Head {
  int64_t tokens, padded, width;
  float scale;
  // Packed copies of the head, with `padded` dense rows each.
  float *keys, *values, *key_gradients, *value_gradients;
  // Scratch space for a block of queries: `kBlock` × `width` each, or the transpose of that.
  float *queries, *transposed_queries, *gradients, *transposed_gradients, *results;
  // The block's attention weights and their gradients, with one row of `kBlock` for each key.
  float *weights, *weight_gradients;
};

}  // namespace

#pragma GCC push_options
DSTOP_TARGET

namespace {

// A matrix that is read one element at a time, and so may be row-major or column-major.
struct StridedMatrix {
  const float* first;
  int64_t row_stride, column_stride;
};

// Stores or adds `left` · `right` in `out`. `out` and `right` are dense, with whole blocks of columns.
template <bool accumulate>
inline void multiply(float* out, StridedMatrix left, const float* right, int64_t rows, int64_t depth, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 8 / kVectors) {
    for (int64_t column = 0; column < columns; column += kBlock) {
      float* const corner = out + row * columns + column;
      Floats sums[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) sums[i] = accumulate ? load(corner + i / kVectors * columns + i % kVectors * kLanes) : Floats{};
      const float *factors = left.first + row * left.row_stride, *terms = right + column;
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k, factors += left.column_stride, terms += columns) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) sums[i] += factors[i / kVectors * left.row_stride] * load(terms + i % kVectors * kLanes);
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) store(corner + i / kVectors * columns + i % kVectors * kLanes, sums[i]);
    }
  }
}

// Copies the rows from `start` up to `end`, with zeros for those past the last token.
void pack(const Head& head, float* dense, Rows rows, int64_t start, int64_t end) {
  for (int64_t row = start; row < end; ++row, dense += head.width) {
    for (int64_t i = 0; i < head.width; i += kLanes) {
      store(dense + i, row < head.tokens ? load(rows.first + row * rows.stride + i) : Floats{});
    }
  }
}

void unpack(const Head& head, Rows rows, const float* dense, int64_t start, int64_t end) {
  for (int64_t row = start; row < end && row < head.tokens; ++row, dense += head.width) {
    for (int64_t i = 0; i < head.width; i += kLanes) store(rows.first + row * rows.stride + i, load(dense + i));
  }
}

// Transposes a block in squares of 8 by 8, each by three rounds of interleaving.
void transpose_block(const Head& head, float* transposed, const float* block) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  typedef int32_t Order __attribute__((vector_size(32)));
  for (int64_t row = 0; row < kBlock; row += 8) {
    for (int64_t column = 0; column < head.width; column += 8) {
      Eight a[8], b[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) a[i] = *reinterpret_cast<const Eight*>(block + (row + i) * head.width + column);
#pragma GCC unroll 4
      for (int i = 0; i < 8; i += 2) {
        b[i] = __builtin_shuffle(a[i], a[i + 1], Order{0, 8, 1, 9, 4, 12, 5, 13});
        b[i + 1] = __builtin_shuffle(a[i], a[i + 1], Order{2, 10, 3, 11, 6, 14, 7, 15});
      }
#pragma GCC unroll 4
      for (int i = 0; i < 8; i += 2) {
        const int j = i / 4 * 4 + i % 4 / 2;
        a[i] = __builtin_shuffle(b[j], b[j + 2], Order{0, 1, 8, 9, 4, 5, 12, 13});
        a[i + 1] = __builtin_shuffle(b[j], b[j + 2], Order{2, 3, 10, 11, 6, 7, 14, 15});
      }
      float* const corner = transposed + column * kBlock + row;
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<Eight*>(corner + i * kBlock) = __builtin_shuffle(a[i], a[i + 4], Order{0, 1, 2, 3, 8, 9, 10, 11});
        *reinterpret_cast<Eight*>(corner + (i + 4) * kBlock) = __builtin_shuffle(a[i], a[i + 4], Order{4, 5, 6, 7, 12, 13, 14, 15});
      }
    }
  }
}

// Leaves the block's softmax in `weights`, and gives the logarithms of its denominators if asked.
void softmax(const Head& head, Rows queries, int64_t start, const Rows* log_sums) {
  const int64_t seen = start + kBlock;
  pack(head, head.queries, queries, start, seen);
  transpose_block(head, head.transposed_queries, head.queries);
  multiply<false>(head.weights, {head.keys, head.width, 1}, head.transposed_queries, seen, head.width, kBlock);
  for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
    Ints positions;
    for (int i = 0; i < kLanes; ++i) positions[i] = start + lane + i;
    const int64_t visible = start + lane + kLanes;
    float* const column = head.weights + lane;
    Floats most = Floats{} - INFINITY, sum{};
    for (int64_t key = 0; key < visible; ++key) {
      const Floats score = int32_t(key) <= positions ? load(column + key * kBlock) * head.scale : Floats{} - INFINITY;
      store(column + key * kBlock, score);
      most = most > score ? most : score;
    }
#pragma GCC unroll 4
    for (int64_t key = 0; key < visible; ++key) {
      const Floats weight = exp_or_zero(load(column + key * kBlock) - most);
      store(column + key * kBlock, weight);
      sum += weight;
    }
    const Floats share = 1 / sum;
    for (int64_t key = 0; key < visible; ++key) store(column + key * kBlock, load(column + key * kBlock) * share);
    for (int64_t key = visible; key < seen; ++key) store(column + key * kBlock, Floats{});
    for (int i = 0; log_sums && i < kLanes && positions[i] < head.tokens; ++i) {
      log_sums->first[positions[i] * log_sums->stride] = most[i] + logf(sum[i]);
    }
  }
}

void attend(const Head& head, Rows queries, Rows outputs, Rows log_sums) {
  for (int64_t start = 0; start < head.tokens; start += kBlock) {
    const int64_t seen = start + kBlock;
    softmax(head, queries, start, &log_sums);
    multiply<false>(head.results, {head.weights, 1, kBlock}, head.values, kBlock, seen, head.width);
    unpack(head, outputs, head.results, start, seen);
  }
}

// Turns the gradients of the attention weights into those of the scores, in place.
void softmax_backward(const Head& head, int64_t seen) {
  for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
    Floats mean{};
    for (int64_t i = lane; i < seen * kBlock; i += kBlock) {
      mean += load(head.weights + i) * load(head.weight_gradients + i);
    }
    for (int64_t i = lane; i < seen * kBlock; i += kBlock) {
      store(head.weight_gradients + i, (load(head.weight_gradients + i) - mean) * load(head.weights + i) * head.scale);
    }
  }
}

void attend_backward(const Head& head, Rows queries, Rows gradients, Rows query_gradients) {
  const int64_t width = head.width;
  for (int64_t start = 0; start < head.tokens; start += kBlock) {
    const int64_t seen = start + kBlock;
    softmax(head, queries, start, nullptr);
    pack(head, head.gradients, gradients, start, seen);
    transpose_block(head, head.transposed_gradients, head.gradients);
    multiply<true>(head.value_gradients, {head.weights, kBlock, 1}, head.gradients, seen, kBlock, width);
    multiply<false>(head.weight_gradients, {head.values, width, 1}, head.transposed_gradients, seen, width, kBlock);
    softmax_backward(head, seen);
    multiply<true>(head.key_gradients, {head.weight_gradients, kBlock, 1}, head.queries, seen, kBlock, width);
    multiply<false>(head.results, {head.weight_gradients, 1, kBlock}, head.keys, kBlock, seen, width);
    unpack(head, query_gradients, head.results, start, seen);
  }
}

}  // namespace

#pragma GCC pop_options

namespace {

using Mask = std::optional<at::Tensor>;

bool has_float_rows(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && tensor.dim() == 4 && tensor.numel() > 0 && tensor.stride(3) == 1;
}

bool is_supported(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double dropout, bool causal,
                  const Mask& mask) {
  if (!causal || dropout != 0 || (mask && mask->defined())) return false;
  if (!has_float_rows(query) || !has_float_rows(key) || !has_float_rows(value)) return false;
  return key.sizes() == value.sizes() && query.size(0) == key.size(0) && query.size(1) % key.size(1) == 0 &&
         query.sizes().slice(2) == key.sizes().slice(2) && query.size(2) <= kLongest && query.size(3) % kBlock == 0;
}

Rows rows_of(const at::Tensor& tensor, int64_t sample, int64_t head) {
  return {tensor.data_ptr<float>() + sample * tensor.stride(0) + head * tensor.stride(1), tensor.stride(2)};
}

// Allocates a result in libtorch's layout, which has a token's heads side by side.
at::Tensor empty_heads(at::IntArrayRef shape) {
  std::vector<int64_t> swapped = shape.vec();
  std::swap(swapped[1], swapped[2]);
  return at::empty(swapped, at::kFloat).transpose(1, 2);
}

// Gives `work` each head of keys and values, packed. A head stays with one thread, so no bit
// depends on how many there are.
template <typename Work>
void for_each_head(const at::Tensor& key, const at::Tensor& value, std::optional<double> scale, const Work& work) {
  const int64_t heads = key.size(1), tokens = key.size(2), width = key.size(3);
  const int64_t padded = (tokens + kBlock - 1) / kBlock * kBlock;
  const int64_t whole = padded * width, block = kBlock * width, lanes = padded * kBlock;
  const at::Tensor scratch = at::empty({at::get_num_threads(), 4 * whole + 5 * block + 2 * lanes}, at::kFloat);
  const auto run_heads = [&](char** numbers, const int64_t*, int64_t count) {
    float* free = scratch.data_ptr<float>() + at::get_thread_num() * scratch.stride(0);
    const auto take = [&](int64_t floats) { return std::exchange(free, free + floats); };
    const Head head{tokens,      padded,      width,       float(scale.value_or(1 / std::sqrt(width))),
                    take(whole), take(whole), take(whole), take(whole),
                    take(block), take(block), take(block), take(block),
                    take(block), take(lanes), take(lanes)};
    const int64_t first = *reinterpret_cast<int64_t*>(numbers[0]);
    for (int64_t number = first; number < first + count; ++number) {
      pack(head, head.keys, rows_of(key, number / heads, number % heads), 0, padded);
      pack(head, head.values, rows_of(value, number / heads, number % heads), 0, padded);
      work(head, number / heads, number % heads);
    }
  };
  // Use a TensorIterator: `at::parallel_for` is inline, and so serial in this build without OpenMP.
  const at::Tensor numbers = at::arange(key.size(0) * heads, at::kLong);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(run_heads, /*grain_size=*/1);
}

std::tuple<at::Tensor, at::Tensor> attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                             double dropout, bool causal, const Mask& mask,
                                             std::optional<double> scale) {
  if (!is_supported(query, key, value, dropout, causal, mask)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, mask, scale);
  }
  const at::Tensor output = empty_heads(query.sizes()), log_sums = empty_heads(query.sizes().slice(0, 3));
  const int64_t group = query.size(1) / key.size(1);
  for_each_head(key, value, scale, [&](const Head& head, int64_t sample, int64_t shared) {
    for (int64_t own = shared * group; own < (shared + 1) * group; ++own) {
      attend(head, rows_of(query, sample, own), rows_of(output, sample, own), rows_of(log_sums, sample, own));
    }
  });
  return {output, log_sums};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sums, double dropout, bool causal, const Mask& mask,
    std::optional<double> scale) {
  if (!is_supported(query, key, value, dropout, causal, mask) || !has_float_rows(gradient) ||
      gradient.sizes() != query.sizes()) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(gradient, query, key, value, output, log_sums,
                                                                         dropout, causal, mask, scale);
  }
  const at::Tensor of_query = empty_heads(query.sizes());
  const at::Tensor of_key = empty_heads(key.sizes()), of_value = empty_heads(key.sizes());
  const int64_t group = query.size(1) / key.size(1);
  for_each_head(key, value, scale, [&](const Head& head, int64_t sample, int64_t shared) {
    std::fill_n(head.key_gradients, head.padded * head.width, 0.f);
    std::fill_n(head.value_gradients, head.padded * head.width, 0.f);
    for (int64_t own = shared * group; own < (shared + 1) * group; ++own) {
      attend_backward(head, rows_of(query, sample, own), rows_of(gradient, sample, own),
                      rows_of(of_query, sample, own));
    }
    unpack(head, rows_of(of_key, sample, shared), head.key_gradients, 0, head.tokens);
    unpack(head, rows_of(of_value, sample, shared), head.value_gradients, 0, head.tokens);
  });
  return {of_query, of_key, of_value};
}

void replace_attention(torch::Library& aten) {
  aten.impl("_scaled_dot_product_flash_attention_for_cpu", attention);
  aten.impl("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward);
}

}  // namespace

// A linear layer as one autograd node, which adds to the weight's gradient within the matrix product.
//
// Autograd would write each micro-batch's gradient to new memory and then add it, which is two
// more passes over every weight, and would make a node of each view on the way.
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shim.h"

namespace {

using torch::autograd::variable_list;

// The layer's backward node. Its edges lead to the input, the weight and the bias.
struct AffineBackward final : torch::autograd::Node {
  // `rows` is the flattened input, which only the weight's gradient needs.
  at::Tensor rows, weight;
  at::DimVector input_shape;
  // Whether the weight is [outputs, inputs] rather than [inputs, outputs].
  bool transposed = false;

  variable_list apply(variable_list&& gradients) override {
    variable_list results(3);
    if (!gradients[0].defined()) return results;
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const at::Tensor gradient = gradients[0].flatten(0, -2);
    if (should_compute_output(0)) {
      results[0] = at::_unsafe_view(gradient.mm(transposed ? weight : weight.t()), input_shape);
    }
    if (rows.defined()) {
      const at::Tensor left = (transposed ? gradient : rows).t(), &right = transposed ? rows : gradient;
      if (weight.is_leaf() && weight.grad().defined()) {
        weight.mutable_grad().addmm_(left, right);
      } else {
        results[1] = left.mm(right);
      }
    }
    if (should_compute_output(2)) results[2] = gradient.sum(0);
    return results;
  }

  void release_variables() override { rows.reset(); }
};

at::Tensor affine(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, bool transposed) {
  at::Tensor rows, result;
  {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    rows = input.flatten(0, -2);
    const at::Tensor matrix = transposed ? weight.t() : weight;
    at::DimVector shape(input.sizes());
    shape.back() = matrix.size(1);
    result = at::_unsafe_view(bias.defined() ? at::addmm(bias, rows, matrix) : rows.mm(matrix), shape);
  }
  if (!torch::autograd::compute_requires_grad(input, weight, bias)) return result;
  const std::shared_ptr<AffineBackward> node(new AffineBackward, torch::autograd::deleteNode);
  node->set_next_edges(torch::autograd::collect_next_edges(input, weight, bias));
  if (weight.requires_grad()) node->rows = rows;
  node->weight = weight;
  node->input_shape = input.sizes();
  node->transposed = transposed;
  torch::autograd::set_history(result, node);
  return result;
}

}  // namespace

// `bias` may be null.
extern "C" Error dstop_affine(const at::Tensor* input, const at::Tensor* weight, const at::Tensor* bias,
                              bool transposed, at::Tensor** out) {
  return guarded([&] { *out = new at::Tensor(affine(*input, *weight, bias ? *bias : at::Tensor(), transposed)); });
}

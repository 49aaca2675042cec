// A linear layer whose backward adds to the weight's gradient within the matrix product.
//
// Autograd would write each micro-batch's gradient to new memory and then add it, which is two
// more passes over every weight.
#include <ATen/ops/addmm.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shim.h"

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// With `transposed`, the weight is [outputs, inputs].
template <bool transposed>
struct Affine : torch::autograd::Function<Affine<transposed>> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias) {
    context->save_for_backward({weight.requires_grad() ? rows : at::Tensor(), weight});
    context->set_materialize_grads(false);
    context->saved_data["bias trains"] = bias && bias->requires_grad();
    const at::Tensor matrix = transposed ? weight.t() : weight;
    return bias ? at::addmm(*bias, rows, matrix) : rows.mm(matrix);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &rows = saved[0], &weight = saved[1], &gradient = gradients[0];
    variable_list results(3);
    if (!gradient.defined()) return results;
    if (context->needs_input_grad(0)) results[0] = gradient.mm(transposed ? weight : weight.t());
    if (rows.defined()) {
      const at::Tensor left = (transposed ? gradient : rows).t(), &right = transposed ? rows : gradient;
      if (weight.is_leaf() && weight.grad().defined()) {
        weight.mutable_grad().addmm_(left, right);
      } else {
        results[1] = left.mm(right);
      }
    }
    if (context->saved_data["bias trains"].toBool()) results[2] = gradient.sum(0);
    return results;
  }
};

}  // namespace

// `bias` may be null.
extern "C" Error dstop_affine(const at::Tensor* input, const at::Tensor* weight, const at::Tensor* bias,
                              bool transposed, at::Tensor** out) {
  return guarded([&] {
    const at::Tensor rows = input->flatten(0, -2);
    const auto offset = bias ? std::optional(*bias) : std::nullopt;
    const at::Tensor result =
        transposed ? Affine<true>::apply(rows, *weight, offset) : Affine<false>::apply(rows, *weight, offset);
    *out = new at::Tensor(result.unflatten(0, input->sizes().slice(0, input->dim() - 1)));
  });
}

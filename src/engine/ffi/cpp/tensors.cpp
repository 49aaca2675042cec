// Storage that can be freed under its views, and the fused optimizers.
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>

#include "shim.h"

// Mirrors `Update` in tensors.rs.
struct Update {
  enum : int { AdamW, Adam, Sgd } rule;
  double lr, beta1, beta2, eps, momentum, weight_decay, gradient_divisor;
};

extern "C" {

// Frees or reallocates a tensor's bytes. Views that autograd has saved share its storage, and so follow.
Error dstop_set_resident(const at::Tensor* tensor, bool resident) {
  return guarded([&] {
    const c10::Storage& storage = tensor->storage();
    const size_t bytes = resident ? tensor->nbytes() : 0;
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  });
}

size_t dstop_storage_bytes(const at::Tensor* tensor) { return tensor->storage().nbytes(); }

Error dstop_update(const Update* update, Tensors weights, Tensors gradients, Tensors first, Tensors second,
                   Tensors counts) {
  return guarded([&] {
    const Update& u = *update;
    const auto targets = weights.vector();
    std::optional<at::Tensor> divisor;
    if (u.gradient_divisor != 1) divisor = at::full({}, u.gradient_divisor, targets.at(0).options());
    if (u.rule == Update::Sgd) {
      at::_fused_sgd_(targets, gradients.vector(), first.vector(), u.weight_decay, u.momentum, u.lr, 0, false, false,
                      false, divisor);
      return;
    }
    const auto steps = counts.vector();
    at::_foreach_add_(steps, 1);
    if (u.rule == Update::Adam) {
      at::_fused_adam_(targets, gradients.vector(), first.vector(), second.vector(), {}, steps, u.lr, u.beta1,
                       u.beta2, u.weight_decay, u.eps, false, false, divisor);
    } else {
      at::_fused_adamw_(targets, gradients.vector(), first.vector(), second.vector(), {}, steps, u.lr, u.beta1,
                        u.beta2, u.weight_decay, u.eps, false, false, divisor);
    }
  });
}
}

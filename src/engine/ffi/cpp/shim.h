// Helpers for the shim, which binds what tch does not. No exception crosses into Rust: a function
// that can fail returns null, or else a message that the caller frees.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <vector>

using Error = char*;

template <typename Body>
Error guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("unknown C++ exception");
  }
}

struct Tensors {
  const at::Tensor* const* items;
  size_t count;

  std::vector<at::Tensor> vector() const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(count);
    for (size_t i = 0; i < count; ++i) tensors.push_back(*items[i]);
    return tensors;
  }
};

// The callback for each allocation on the training device. A free has a negative size.
using NoteAllocation = void (*)(const void* address, int64_t size);

// Puts dstop's own CPU kernels in place, where the processor can run them. They replace libtorch's
// slowest, below autograd and the FLOP counter, and hand back any call that they are not made for.
#include <ATen/core/Tensor.h>
#include <ATen/Version.h>
#include <torch/library.h>

#include "shim.h"

#if defined(__x86_64__)
void use_avx2_kernels(torch::Library& aten);
void use_avx512_kernels(torch::Library& aten);

namespace {

// Hides libtorch's warning that one of its kernels has been replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void replace_kernels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  at::get_cpu_capability() == "AVX512" ? use_avx512_kernels(aten) : use_avx2_kernels(aten);
}

}  // namespace
#else
static void replace_kernels() {}
#endif

extern "C" Error dstop_use_fast_kernels() { return guarded(replace_kernels); }

// dstop's own CPU kernels, compiled for AVX2.
#if defined(__x86_64__)
#define DSTOP_LANES 8
#define DSTOP_TARGET _Pragma("GCC target(\"avx2,fma\")")

#include "attention.h"
#include "gelu.h"

void use_avx2_kernels(torch::Library& aten) {
  replace_attention(aten);
  replace_gelu(aten);
}
#endif

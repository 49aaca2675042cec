// dstop's own CPU kernels, compiled for AVX-512.
#if defined(__x86_64__)
#define DSTOP_LANES 16
#define DSTOP_TARGET _Pragma("GCC target(\"avx512f,avx512dq,avx512vl,fma\")")

#include "attention.h"
#include "gelu.h"

void use_avx512_kernels(torch::Library& aten) {
  replace_attention(aten);
  replace_gelu(aten);
}
#endif

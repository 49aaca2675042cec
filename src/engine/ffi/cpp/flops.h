#pragma once

#include <cstdint>

// One thread's running FLOP totals. Mirrors `FlopCounter` in autograd.rs.
struct FlopCounter {
  uint64_t flops;
  // The number of heavy operations that had no formula.
  uint64_t uncounted;
  uint64_t cost_ns;
};

extern thread_local FlopCounter flop_counter;

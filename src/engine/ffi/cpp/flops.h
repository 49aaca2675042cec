#pragma once

#include <cstdint>

// Running totals of one thread.
struct FlopCounter {
  uint64_t flops;
  // Heavy operations that have no formula.
  uint64_t uncounted;
  uint64_t cost_ns;
};

extern thread_local FlopCounter flop_counter;

// Counts the training device's allocations, and has a CPU allocator that reports its own.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "shim.h"

namespace {

struct Entry {
  const void* address;
  int64_t size;
};

std::atomic<int64_t> live{0};
std::atomic<int64_t> peak{0};
// Gloo's threads free buffers at times of their own, so activations are counted per thread.
thread_local int64_t net_on_thread = 0;
thread_local bool journalling = false;
thread_local std::vector<Entry> journal;

void note(const void* address, int64_t size) {
  const int64_t now = live.fetch_add(size, std::memory_order_relaxed) + size;
  if (now > peak.load(std::memory_order_relaxed)) peak.store(now, std::memory_order_relaxed);
  net_on_thread += size;
  if (journalling) journal.push_back({address, size});
}

struct alignas(64) Header {
  size_t size;
  // The length of the mapping, or 0 for a small block, which comes from malloc.
  size_t mapped;
  uint64_t freed_in;
};

// malloc either keeps large blocks for ever, which hides what ZeRO frees, or returns them at once
// and pays page faults in every step. This cache keeps the blocks that the last step used.
class BlockCache {
 public:
  Header* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    Header* block = reuse(bytes);
    if (!block) block = map(bytes);
    if (block) most_in_use_ = std::max(most_in_use_, in_use_ += block->mapped);
    return block;
  }

  void give(Header* block) {
    const std::lock_guard lock(mutex_);
    block->freed_in = round_;
    in_use_ -= block->mapped;
    free_[block->mapped].push_back(block);
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    for (auto list = free_.begin(); list != free_.end();) {
      auto& blocks = list->second;
      auto fresh = blocks.begin();
      while (fresh != blocks.end() && (*fresh)->freed_in < round_) unmap(*fresh++);
      blocks.erase(blocks.begin(), fresh);
      list = blocks.empty() ? free_.erase(list) : std::next(list);
    }
    ++round_;
  }

 private:
  static constexpr size_t kSlack = 32 << 20;
  static constexpr size_t kHugePage = 2 << 20;

  Header* reuse(size_t bytes) {
    for (auto list = free_.lower_bound(bytes); list != free_.end() && list->first <= bytes + bytes / 8; ++list) {
      if (list->second.empty()) continue;
      Header* block = list->second.back();
      list->second.pop_back();
      return block;
    }
    return nullptr;
  }

  Header* map(size_t bytes) {
    const size_t needed = std::max(most_in_use_, in_use_ + bytes);
    for (auto& [size, blocks] : free_) {
      for (; !blocks.empty() && mapped_ + bytes > needed + needed / 4 + kSlack; blocks.pop_back()) {
        unmap(blocks.back());
      }
    }
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    if (bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
    mapped_ += bytes;
    return new (start) Header{0, bytes, 0};
  }

  void unmap(Header* block) {
    mapped_ -= block->mapped;
    munmap(block, block->mapped);
  }

  std::mutex mutex_;
  std::map<size_t, std::vector<Header*>> free_;
  size_t mapped_ = 0, in_use_ = 0, most_in_use_ = 0;
  uint64_t round_ = 0;
};

// The cache is never destroyed, since tensors may outlive static destructors.
BlockCache& cache = *new BlockCache;

struct CountingAllocator final : c10::Allocator {
  static constexpr size_t kLarge = 16 << 10;
  static constexpr size_t kPage = 4096;

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, &release, c10::kCPU};
    Header* block = nullptr;
    if (size >= kLarge) {
      block = cache.take((sizeof(Header) + size + kPage - 1) / kPage * kPage);
    } else if (void* start; posix_memalign(&start, alignof(Header), sizeof(Header) + size) == 0) {
      block = new (start) Header{};
    }
    TORCH_CHECK_WITH(OutOfMemoryError, block, "out of memory: tried to allocate ", size, " bytes");
    block->size = size;
    note(block + 1, size);
    return {block + 1, block + 1, &release, c10::kCPU};
  }

  static void release(void* data) {
    if (!data) return;
    Header* block = static_cast<Header*>(data) - 1;
    note(data, -static_cast<int64_t>(block->size));
    block->mapped ? cache.give(block) : free(block);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
};

}  // namespace

extern "C" {

void dstop_memory_note(const void* address, int64_t size) { note(address, size); }

void dstop_memory_count_cpu() { c10::SetCPUAllocator(new CountingAllocator, 1); }

void dstop_memory_trim() { cache.trim(); }

int64_t dstop_memory_net_on_thread() { return net_on_thread; }

int64_t dstop_memory_take_peak() {
  const int64_t now = live.load(std::memory_order_relaxed);
  return std::max(now, peak.exchange(now, std::memory_order_relaxed));
}

void dstop_memory_journal(bool on) {
  if (journalling) journal.clear();
  journalling = on;
}

void dstop_memory_drain(void* reader, void (*read)(void*, const void*, int64_t)) {
  for (const Entry& entry : journal) read(reader, entry.address, entry.size);
  journal.clear();
}
}

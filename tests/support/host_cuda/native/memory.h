// Device memory, which is counted and checked for races, and pinned host memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <set>

#include "streams.h"

namespace host_cuda {

constexpr int64_t kGranule = 512;  // the caching allocator rounds every request up to this

struct Range {
  char *begin, *end;

  size_t size() const { return end - begin; }
  bool overlaps(const Range& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Range& other) const { return begin <= other.begin && other.end <= end; }
};

// From a tensor's first element to its last.
inline Range range_of(const at::Tensor& x) {
  auto* begin = static_cast<char*>(const_cast<void*>(x.const_data_ptr()));
  int64_t last = 0;
  for (int64_t dim = 0; dim < x.dim(); ++dim) last += (x.size(dim) - 1) * x.stride(dim);
  return {begin, x.numel() ? begin + (last + 1) * x.itemsize() : begin};
}

struct Access {
  Range range;
  Moment moment;
  bool writes;
  std::string by;
};

struct Block {
  c10::DataPtr memory;
  int64_t size;
  StreamNumber home;                  // the caching allocator hands a freed block out again on this stream at once
  std::set<StreamNumber> recorded;    // unless `record_stream` has named the others that use it
  std::vector<Access> accesses;       // those that a later one could still race with

  int64_t counted() const { return (size + kGranule - 1) / kGranule * kGranule; }
};

struct Heap {
  std::map<char*, Block> blocks;
  std::map<char*, c10::DataPtr> pinned;
  std::map<StreamNumber, std::vector<Access>> freed;  // other streams' uses of a stream's freed blocks
  int64_t allocated = 0, peak = 0;
};
inline Heap& heap = *new Heap;

inline Block* block_at(const void* address) {
  auto after = heap.blocks.upper_bound(static_cast<char*>(const_cast<void*>(address)));
  if (after == heap.blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.size ? &block : nullptr;
}

// Notes that the kernel at `moment` uses device memory. It must come after every use that it conflicts with.
inline void access(Range range, Moment moment, bool writes, const std::string& by) {
  if (!range.size()) return;
  std::lock_guard guard(timeline.lock);
  Block* block = block_at(range.begin);
  if (!block || block != block_at(range.end - 1)) return report_later(by + " has made an illegal memory access.");
  const Clock& known = clock_of(moment.stream);
  for (const auto& old : block->accesses) {
    if (old.range.overlaps(range) && (writes || old.writes) && !old.moment.is_known_to(known)) {
      report_later(c10::str(by, writes ? " writes" : " reads", " on ", name_of(moment.stream), " what ", old.by,
                            old.writes ? " writes" : " reads", " on ", name_of(old.moment.stream),
                            ", with no event between."));
    }
  }
  std::erase_if(block->accesses, [&](const Access& old) {
    return range.covers(old.range) && (writes || (!old.writes && old.moment.stream == moment.stream));
  });
  block->accesses.push_back({range, moment, writes, by});
}

inline void release(void* address) {
  std::lock_guard guard(timeline.lock);
  auto block = heap.blocks.extract(static_cast<char*>(address));
  auto& [memory, size, home, recorded, accesses] = block.mapped();
  for (const auto& old : accesses) {
    if (old.moment.stream != home && !recorded.count(old.moment.stream)) heap.freed[home].push_back(old);
  }
  heap.allocated -= block.mapped().counted();
}

// The next allocation on a stream may get any block that has been freed on it.
inline void require_reusable(StreamNumber home) {
  for (const auto& old : std::exchange(heap.freed[home], {})) {
    if (!old.moment.is_known_to(clock_of(home))) {
      report_later(c10::str("A tensor of ", name_of(home), " was freed while ", old.by, " uses it on ",
                            name_of(old.moment.stream), ", with no event between."));
    }
  }
}

// Turns host memory into device memory. The block's earlier owner may have used it until now, on the current stream.
inline c10::DataPtr adopt(c10::DataPtr memory, size_t size, c10::DeviceIndex device) {
  if (!size) return {nullptr, {c10::kCUDA, device}};
  std::lock_guard guard(timeline.lock);
  auto* start = static_cast<char*>(memory.get());
  StreamNumber home = current_stream(device);
  require_reusable(home);
  Block& block = heap.blocks[start] = Block{std::move(memory), int64_t(size), home};
  block.accesses.push_back({{start, start + size}, last_work_on(home), true, "the memory's last owner"});
  heap.allocated += block.counted();
  heap.peak = std::max(heap.peak, heap.allocated);
  return {start, start, release, {c10::kCUDA, device}};
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    return adopt(c10::GetDefaultCPUAllocator()->allocate(size), size, current_device);
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { heap.peak = heap.allocated; }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    std::lock_guard guard(timeline.lock);
    if (Block* block = block_at(memory.get())) block->recorded.insert(number_of(stream));
  }

  // One count serves all devices, since a rank uses one.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = heap.allocated;
    stats.allocated_bytes[0].peak = heap.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
};
inline auto& device_allocator = *new DeviceAllocator;

struct PinnedAllocator final : c10::Allocator {
  static void unpin(void* address) {
    std::lock_guard guard(timeline.lock);
    heap.pinned.erase(static_cast<char*>(address));
  }

  c10::DataPtr allocate(size_t size) override {
    auto memory = c10::GetDefaultCPUAllocator()->allocate(std::max<size_t>(size, 1));
    auto* start = static_cast<char*>(memory.get());
    std::lock_guard guard(timeline.lock);
    heap.pinned[start] = std::move(memory);
    return {start, start, unpin, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};
inline auto& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* start) {
  std::lock_guard guard(timeline.lock);
  return heap.pinned.count(static_cast<char*>(const_cast<void*>(start)));
}

}  // namespace host_cuda

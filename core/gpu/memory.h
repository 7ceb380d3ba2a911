// Where a GPU's buffers come from: the GPU's own memory, or pinned memory on the host.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "core/base/buffer.h"
#include "core/device/driver.h"

namespace poseidon {

/// A GPU's memory, allocated in the order of one queue, and released in that of another.
class GpuMemory final : public Memory {
 public:
  GpuMemory(Driver& driver, Queue first, Queue last) : driver_(driver), first_(first), last_(last) {}

  std::byte* allocate(std::size_t size_bytes) override { return driver_.allocate(size_bytes, first_); }
  void release(std::byte* data, std::size_t /*size_bytes*/) noexcept override { driver_.release(data, last_); }

 private:
  Driver& driver_;
  Queue first_;
  Queue last_;
};

/// Pinning is slow, and unpinning waits for the whole GPU. So blocks are kept, in sizes that are powers of two.
class PinnedMemory final : public Memory {
 public:
  explicit PinnedMemory(Driver& driver) : driver_(driver) {}

  std::byte* allocate(std::size_t size_bytes) override {
    if (const std::lock_guard lock(mutex_); !free_[rounded(size_bytes)].empty()) {
      std::vector<std::byte*>& blocks = free_[rounded(size_bytes)];
      std::byte* block = blocks.back();
      blocks.pop_back();
      return block;
    }
    return driver_.allocate_pinned(rounded(size_bytes));
  }

  void release(std::byte* data, std::size_t size_bytes) noexcept override {
    const std::lock_guard lock(mutex_);
    free_[rounded(size_bytes)].push_back(data);
  }

 private:
  static std::size_t rounded(std::size_t size_bytes) { return std::bit_ceil(std::max(size_bytes, 4 * kibibyte)); }

  Driver& driver_;
  std::mutex mutex_;
  std::map<std::size_t, std::vector<std::byte*>> free_;
};

}  // namespace poseidon

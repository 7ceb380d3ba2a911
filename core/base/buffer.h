// Memory that is kept between steps, because a fresh page costs more than the bytes that cross it.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/base/bytes.h"

namespace poseidon {

/// Where a buffer's bytes come from. They are aligned for any type, and uninitialised.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual std::byte* allocate(std::size_t size_bytes) = 0;
  virtual void release(std::byte* data, std::size_t size_bytes) noexcept = 0;
};

Memory& host_memory();

class Buffer {
 public:
  Buffer() : Buffer(host_memory()) {}
  explicit Buffer(Memory& memory) : data_(nullptr, {&memory, 0}) {}

  /// Whether `resize` would keep the memory that the buffer has.
  [[nodiscard]] bool fits(std::size_t size_bytes) const;
  /// Returns `size_bytes` of memory. What the buffer held is lost if it has to grow, or is far too large.
  Bytes resize(std::size_t size_bytes);

  [[nodiscard]] Bytes bytes() const { return {data_.get(), size_bytes_}; }

  template <class T>
  T* resize_for(std::size_t count) {
    return reinterpret_cast<T*>(resize(count * sizeof(T)).data());
  }

 private:
  struct Release {
    Memory* memory;
    std::size_t capacity_bytes;

    void operator()(std::byte* data) const { memory->release(data, capacity_bytes); }
  };

  std::unique_ptr<std::byte, Release> data_;
  std::size_t size_bytes_ = 0;
};

/// Buffers of one largest size, for one thread. The last one returned is the next one lent, while it is in the cache.
class BufferPool {
 public:
  /// The buffer holds at least `size_bytes`.
  Buffer take(std::size_t size_bytes);
  void give_back(Buffer buffer) { free_.push_back(std::move(buffer)); }

 private:
  std::vector<Buffer> free_;
};

/// For a thread that is about to call oneDNN's GEMM, which allocates aligned memory in every call. Before version 2.38,
/// glibc keeps the offcuts of such a block in the thread's cache, where they stop the block from being used again: that
/// wastes 13 MiB a thread. A cache that is already full takes no offcuts.
void fill_allocator_cache();

}  // namespace poseidon

#include "core/buffer.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon {

Bytes Buffer::resize(std::size_t size_bytes) {
  constexpr std::size_t kAlignment = 64;
  const bool wasteful = capacity_bytes_ > std::max(4 * size_bytes, 4 * kMiB);
  if (size_bytes > capacity_bytes_ || wasteful) {
    data_.reset();
    size_bytes_ = capacity_bytes_ = 0;
    const std::size_t rounded_bytes = (size_bytes / kAlignment + 1) * kAlignment;
    data_.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, rounded_bytes)));
    if (!data_) throw Error(fmt::format("out of memory for a buffer of {} bytes", size_bytes));
    capacity_bytes_ = rounded_bytes;
  }
  size_bytes_ = size_bytes;
  return bytes();
}

Buffer BufferPool::take(std::size_t size_bytes) {
  Buffer buffer;
  if (!free_.empty()) {
    buffer = std::move(free_.back());
    free_.pop_back();
  }
  if (buffer.bytes().size() < size_bytes) buffer.resize(size_bytes);
  return buffer;
}

}  // namespace poseidon

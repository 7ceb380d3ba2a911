#include "core/buffer.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>

namespace poseidon {

Bytes Buffer::resize(std::size_t size_bytes) {
  constexpr std::size_t cache_line_bytes = 64;
  constexpr std::size_t huge_page_bytes = 2 * mebibyte;
  const bool wasteful = capacity_bytes_ > std::max(4 * size_bytes, 4 * mebibyte);
  if (size_bytes > capacity_bytes_ || wasteful) {
    data_.reset();
    size_bytes_ = capacity_bytes_ = 0;
    void* data = nullptr;
    const bool is_huge = size_bytes >= huge_page_bytes;
    if (posix_memalign(&data, is_huge ? huge_page_bytes : cache_line_bytes, size_bytes) != 0) {
      throw Error(fmt::format("out of memory for a buffer of {} bytes", size_bytes));
    }
    if (is_huge) madvise(data, size_bytes, MADV_HUGEPAGE);
    data_.reset(static_cast<std::byte*>(data));
    capacity_bytes_ = size_bytes;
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

void fill_allocator_cache() {
  constexpr std::size_t entries_per_size = 7;
  constexpr std::size_t sizes = 10;
  std::array<void* volatile, sizes * entries_per_size> blocks{};
  for (std::size_t i = 0; i < blocks.size(); ++i) blocks[i] = std::malloc(24 + 16 * (i % sizes));
  for (void* block : blocks) std::free(block);
}

}  // namespace poseidon

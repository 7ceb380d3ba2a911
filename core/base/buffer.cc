#include "core/base/buffer.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>

namespace poseidon {
namespace {

class HostMemory final : public Memory {
 public:
  std::byte* allocate(std::size_t size_bytes) override {
    constexpr std::size_t cache_line_bytes = 64;
    constexpr std::size_t huge_page_bytes = 2 * mebibyte;
    void* data = nullptr;
    const bool is_huge = size_bytes >= huge_page_bytes;
    if (posix_memalign(&data, is_huge ? huge_page_bytes : cache_line_bytes, size_bytes) != 0) {
      throw Error(fmt::format("out of memory for a buffer of {} bytes", size_bytes));
    }
    if (is_huge) madvise(data, size_bytes, MADV_HUGEPAGE);
    return static_cast<std::byte*>(data);
  }

  void release(std::byte* data, std::size_t /*size_bytes*/) noexcept override { std::free(data); }
};

}  // namespace

Memory& host_memory() {
  static auto* const memory = new HostMemory;  // A session may be closed by an exit handler, after static destructors.
  return *memory;
}

bool Buffer::fits(std::size_t size_bytes) const {
  const std::size_t capacity_bytes = data_ ? data_.get_deleter().capacity_bytes : 0;
  return size_bytes <= capacity_bytes && capacity_bytes <= std::max(4 * size_bytes, 4 * mebibyte);
}

Bytes Buffer::resize(std::size_t size_bytes) {
  if (!fits(size_bytes)) {
    data_.reset();
    size_bytes_ = 0;
    Release& release = data_.get_deleter();
    if (size_bytes > 0) data_.reset(release.memory->allocate(size_bytes));
    release.capacity_bytes = size_bytes;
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

// Floats that start as zero, and keep their address when the Buffer moves.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

#include "worker/base/fail.h"

namespace worker {

class Buffer {
 public:
  explicit Buffer(std::int64_t size) : size_(size) {
    constexpr std::size_t cache_line_bytes = 64;
    constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
    const std::size_t size_bytes = size * sizeof(float);
    const bool large = size_bytes >= huge_page_bytes;

    void* memory = nullptr;
    if (posix_memalign(&memory, large ? huge_page_bytes : cache_line_bytes, size_bytes) != 0) {
      fail("out of memory for {} bytes; use a smaller --batch or model", size_bytes);
    }
    values_.reset(static_cast<float*>(memory));
    // GEMM walks across the rows of a wide weight, and misses the TLB on each with small pages. It is only advice.
    if (large) madvise(memory, size_bytes, MADV_HUGEPAGE);
    std::fill_n(data(), size, 0.0F);
  }

  [[nodiscard]] float* data() const { return values_.get(); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::span<float> span() const { return {data(), static_cast<std::size_t>(size_)}; }

 private:
  std::unique_ptr<float, void (*)(void*)> values_{nullptr, std::free};
  std::int64_t size_;
};

}  // namespace worker

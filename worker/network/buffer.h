// Floats that start as zero, and keep their address when the Buffer moves.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

namespace worker {

class Buffer {
 public:
  explicit Buffer(std::int64_t size);

  [[nodiscard]] float* data() const { return values_.get(); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::span<float> span() const { return {data(), static_cast<std::size_t>(size_)}; }

 private:
  struct Free {
    void operator()(float* values) const { std::free(values); }
  };
  std::unique_ptr<float, Free> values_;
  std::int64_t size_;
};

}  // namespace worker

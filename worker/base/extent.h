// The shape of one sample. In memory the channel varies fastest (HWC). A vector has height and width 1.
#pragma once

#include <cstdint>

namespace worker {

struct Extent {
  std::int64_t channels = 0;
  std::int64_t height = 1;
  std::int64_t width = 1;

  [[nodiscard]] std::int64_t size() const { return channels * height * width; }
  bool operator==(const Extent&) const = default;
};

}  // namespace worker

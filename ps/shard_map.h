// Which server owns which values. Every tensor is spread over all servers, so that each layer alone can use all links.
#pragma once

#include <cstddef>
#include <vector>

#include "core/math/tensor_view.h"

namespace poseidon {

/// One server's run of a tensor's values, cut into blocks.
class Shard {
 public:
  Shard(Range values, std::size_t value_bytes, std::size_t block_bytes);

  [[nodiscard]] std::size_t block_count() const { return block_count_; }
  [[nodiscard]] Range block(std::size_t index) const;

 private:
  Range values_;
  std::size_t block_count_;
};

/// Cuts `count` values into one run a server, in proportion to `shares`.
std::vector<Range> shard_ranges(std::size_t count, const std::vector<double>& shares);

}  // namespace poseidon

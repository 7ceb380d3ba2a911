#include "ps/shard_map.h"

#include <algorithm>
#include <cmath>

namespace poseidon {

Shard::Shard(Range values, std::size_t value_bytes, std::size_t block_bytes) : values_(values) {
  const std::size_t block_values = std::max<std::size_t>(1, block_bytes / value_bytes);
  block_count_ = (values.size() + block_values - 1) / block_values;
}

Range Shard::block(std::size_t index) const {
  const Range part = even_part(values_.size(), block_count_, index);
  return {values_.begin + part.begin, values_.begin + part.end};
}

std::vector<Range> shard_ranges(std::size_t count, const std::vector<double>& shares) {
  std::vector<Range> ranges;
  double share_so_far = 0;
  std::size_t begin = 0;
  for (const double share : shares) {
    share_so_far += share;
    const auto end = std::min(count, static_cast<std::size_t>(std::llround(share_so_far * static_cast<double>(count))));
    ranges.push_back({std::exchange(begin, end), end});
  }
  ranges.back().end = count;
  return ranges;
}

}  // namespace poseidon

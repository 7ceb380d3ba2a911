// What a worker's waits and bytes came to, and the summary of that with which a job ends.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/transport/timeline.h"

namespace poseidon {

struct WorkerStats {
  double total_s = 0;
  double traffic_bytes = 0;
  double allreduce_bytes = 0;  ///< What the same tensors would have taken.
  /// A wait goes to the last rank to answer the roll call for as long as that took, and from then on to the layer.
  std::map<int, double> waited_for_rank_s = {};
  std::map<LayerId, double> waited_for_layer_s = {};

  static auto fields(auto& self) {
    return std::tie(self.total_s, self.traffic_bytes, self.allreduce_bytes, self.waited_for_rank_s,
                    self.waited_for_layer_s);
  }
};

/// The lines of the summary, which give the mean over the workers' stats.
std::vector<std::string> summarise(std::span<const WorkerStats> all_stats, std::span<const std::string> layer_names,
                                   const std::function<std::string(int)>& rank_name);

}  // namespace poseidon

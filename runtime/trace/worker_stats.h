// What a worker's waits and bytes came to, and the summary of that with which a job ends.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/transport/timeline.h"

namespace poseidon {

struct Account {
  double total_s = 0;
  double traffic_bytes = 0;
  double allreduce_bytes = 0;  ///< What the same tensors would have taken.
  /// A wait goes to the last rank to answer the roll call for as long as that took, and from then on to the layer.
  std::map<int, double> waited_for_rank_s = {};
  std::map<LayerId, double> waited_for_layer_s = {};

  [[nodiscard]] Note encode() const;
  static Account decode(ConstBytes note);
};

/// The lines of the summary, which give the mean over the workers' accounts.
std::vector<std::string> summarise(std::span<const Account> accounts, std::span<const std::string> layer_names,
                                   const std::function<std::string(int)>& rank_name);

}  // namespace poseidon

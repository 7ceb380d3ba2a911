// What `auto` makes of the steps that it has timed. It needs no MPI and no clock.
//
// A link that is not full seems faster than it is, since buffers and shapers take short bursts at once. So a milder
// code is only a trial, and each trial that fails doubles the time until the next.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "runtime/plan/compression.h"

namespace poseidon {

/// Of a step since the last review.
struct StepMeasures {
  std::uint64_t steps = 0;
  double compute_s = 0;
  double wait_s = 0;
  double sent_bytes = 0;
  /// While there was something to send. Infinite if that was too little to tell.
  double link_bytes_per_s = std::numeric_limits<double>::infinity();
};

class AutoCompression {
 public:
  Compression review(const StepMeasures& step, Compression current, std::vector<Workload> models, const Config& config,
                     Payloads payloads);

 private:
  std::optional<double> link_bytes_per_s_;
  bool wanted_updates_ = false;  ///< In the last review.
  bool is_on_trial_ = false;
  double since_change_s_ = 0;
  double hold_s_ = 0;  ///< For so long after a change, no milder code is tried.
};

}  // namespace poseidon

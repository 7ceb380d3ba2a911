// One exchange among the workers, and the roll call that runs beside it.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/base/task.h"
#include "core/math/combine.h"
#include "core/transport/communicator.h"

namespace poseidon {

class Scheme;

/// The result is Σ weight · gradient / divisor.
struct Round {
  /// The scheme may use any part from this one on.
  MessageId id;
  Priority priority = 0;
  /// One a worker. 0 for a worker that has nothing, and whose buffer must not be read.
  std::vector<double> weights = {};
  double divisor = 1;
  /// What each worker's `Scheme::metadata` returned.
  std::vector<ConstBytes> metadata = {};
  Operation operation = Operation::sum;
  /// Until it is open, the weights, the divisor and the metadata are not known.
  Gate roll_call = {};

  /// Only a worker that contributes starts before the roll call's end, so it may ask this of itself at any time.
  [[nodiscard]] bool contributes(int worker) const { return weights.empty() || weights[worker] != 0; }
  /// Whether it is known by now that nobody contributes.
  [[nodiscard]] bool is_void() const { return !weights.empty() && !anyone_contributes(); }
  [[nodiscard]] bool anyone_contributes() const {
    return std::ranges::any_of(weights, [](double weight) { return weight != 0; });
  }
};

/// This worker's side of a round's roll call.
struct RoundOpening {
  bool contributes = true;
  ByteString answer;
  /// Fills in the round from all the workers' answers. Returns false to call it off, which all workers must do alike.
  std::function<bool(const std::vector<ByteString>& answers)> read;
};

/// The roll call has the first id of the round, so the round's own must be a later one. `answers` must outlast
/// `Scheme::finish`.
Task run_round(const Communicator& workers, Scheme& scheme, Round& round, RoundOpening opening,
               std::vector<ByteString>& answers);

}  // namespace poseidon

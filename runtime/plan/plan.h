// Chooses each layer's scheme, and which layers travel together. It needs no MPI.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan/schemes.h"

namespace poseidon {

struct Choice {
  const SchemeType* scheme = &plain_allreduce();
  std::uint64_t bytes_per_step = 0;
  std::string why;
  /// For factors, unless the settings force them: a step in which any worker's factors are larger goes dense.
  std::optional<double> most_factor_bytes = {};
  Code code = {};
};

/// Fills in what follows from the scheme.
Choice make_choice(const SchemeType& scheme, std::string why, const Layer& layer, const CostModel& costs,
                   const Config& config);

/// One choice a layer. The same inputs give the same plan on every worker.
std::vector<Choice> choose_schemes(std::span<const Layer> layers, const CostModel& costs, const Config& config);

/// Groups the layers' indices into buckets. Small dense layers of one type and scheme share one with their neighbours.
std::vector<std::vector<std::size_t>> form_buckets(std::span<const Layer> layers, std::span<const Choice> choices,
                                                   std::size_t most_bytes = host_bucket_bytes);

/// The table that the chief prints: one row a layer, if there is room. Otherwise layers that differ only in the numbers
/// in their names share a row. If there are still too many rows, those of the largest weights stay, and the rest are
/// summed up by scheme.
std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs);

}  // namespace poseidon

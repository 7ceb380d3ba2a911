// Chooses each layer's scheme, and which layers travel together. It needs no MPI.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/scheme/cost.h"

namespace poseidon {

struct Choice {
  SchemeKind scheme = SchemeKind::allreduce;
  std::uint64_t bytes_per_step = 0;
  std::string why;
  /// For `sfb`, unless the settings force it: a step in which any worker's factors are larger goes dense.
  std::optional<double> most_factor_bytes = {};
};

/// Fills in what follows from the scheme.
Choice make_choice(SchemeKind scheme, std::string why, const Layer& layer, const CostModel& costs,
                   const Config& config);

/// Whether every worker would rebuild the same bits from the layer's factors.
bool rebuilds_alike(const Layer& layer, const CostModel& costs);

/// One choice a layer. The same inputs give the same plan on every worker.
std::vector<Choice> choose_schemes(std::span<const Layer> layers, const CostModel& costs, const Config& config);

/// Groups the layers' indices into buckets. Small dense layers of one type and scheme share one with their neighbours.
std::vector<std::vector<std::size_t>> form_buckets(std::span<const Layer> layers, std::span<const Choice> choices);

/// The table that the chief prints.
std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs);

}  // namespace poseidon

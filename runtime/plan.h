// Chooses each layer's scheme, and which layers travel together. It needs no MPI.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/cost.h"

namespace poseidon {

struct Choice {
  SchemeKind scheme = SchemeKind::allreduce;
  std::uint64_t bytes_per_step = 0;
  std::string why;
};

/// One choice a layer. The same inputs give the same plan on every worker.
std::vector<Choice> choose_schemes(std::span<const Layer> layers, const CostModel& costs, const Config& config);

/// Groups the layers' indices into buckets. Small dense layers of one type and scheme share one with their neighbours.
std::vector<std::vector<std::size_t>> form_buckets(std::span<const Layer> layers, std::span<const Choice> choices);

/// The table that the chief prints.
std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs);

}  // namespace poseidon

// Chooses the compression of a job's models, for a ratio or for a link. It needs no MPI.
#pragma once

#include <span>
#include <vector>

#include "core/settings/compression.h"
#include "runtime/plan/plan.h"

namespace poseidon {

/// A model, as far as the choice depends on it.
struct Workload {
  std::vector<Layer> layers;
  CostModel costs;
  double backward_s = 0;  ///< From its first gradient to its last.
};

/// What a job may exchange. One that has gone over to updates stays with them: its workers' optimizers and loss scales
/// have come to differ, so equal gradients would no longer keep the replicas equal.
enum class Payloads : std::uint8_t { gradients, either, updates };

constexpr double strongest_mild_ratio = 8;

/// The mildest compression that sends at most 1 / `ratio` of float32's bytes, or else the strongest of gradients.
/// Above 8 that takes updates, unless the models' factors make gradients as small.
Compression compression_for_ratio(double ratio, std::span<const Workload> models, const Config& config,
                                  Payloads payloads);

/// The mildest compression under which a step that computes for `compute_s` hardly waits, or else the strongest that
/// `auto` may take.
Compression compression_for_link(double compute_s, std::span<const Workload> models, const Config& config,
                                 Payloads payloads);

/// The most that such a step may wait, if its traffic is to count as hidden.
constexpr double tolerable_wait_s(double compute_s) { return 0.05 * compute_s + 0.002; }

bool is_stronger(Compression a, Compression b);

/// What one worker sends for a layer's updates in a step, and for how long that keeps the busiest link.
Cost estimate_updates(const Layer& layer, const CostModel& costs, Compression compression);
/// The plan of a model whose updates travel.
std::vector<Choice> choices_for_updates(std::span<const Layer> layers, const CostModel& costs, Compression compression);

}  // namespace poseidon

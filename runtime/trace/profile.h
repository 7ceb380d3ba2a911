// A model's step with no exchange: what psd_predict starts from. docs/prediction.md gives its JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>
#include <span>
#include <vector>

#include "core/scheme/cost.h"
#include "core/transport/timeline.h"

namespace poseidon {

/// Times count the program's own computing since the last push of the step before, less the products of factors.
struct LayerTimes {
  double ready_s = 0;                  ///< Until backward has the layer's gradient or factors.
  std::optional<double> input_s = {};  ///< Until forward has its input, if that may leave then.
  /// Multiplying out one worker's factors, if that was measured. Zeros in them make it quicker than the planner thinks.
  std::optional<double> product_s = {};
};

struct Profile {
  Rates rates;
  /// Those with which the traffic shares the host's cores. With 0, it takes nothing from the computing.
  int threads = 0;
  /// What a worker sends to every other after backward, outside the plan: in the program's own allgathers.
  double gathered_bytes = 0;
  std::vector<Layer> layers = {};
  std::vector<LayerTimes> times = {};
};

/// A model as the timeline knows it.
struct TracedModel {
  std::vector<Layer> layers;
  std::vector<LayerId> ids;
  std::vector<Channel> channels;
  /// Only for a model that is averaged on the host.
  std::optional<Rates> rates;
};

/// The median step in one worker's spans, which are in the order of their beginnings. Null if they hold no whole step.
std::optional<Profile> profile_of(std::span<const Span> spans, const TracedModel& model);

nlohmann::ordered_json profile_json(const Profile& profile);

}  // namespace poseidon

// All that a scheme tells the runtime of itself: its name, its cost, and how to run it.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/scheme/cost.h"
#include "core/scheme/scheme.h"
#include "core/scheme/store_client.h"
#include "core/settings/config.h"
#include "core/transport/communicator.h"

namespace poseidon {

class Device;
struct SchemeType;

/// What one tensor's `Scheme` is made with. `factors` and the next two are for a scheme that sends factors.
struct SchemeContext {
  const Communicator& workers;
  const Communicator& servers;
  const Config& config;
  Device& device;
  FactorKind factors = FactorKind::none;
  /// If set, a step in which any worker has a dense part, or larger factors than this, goes by `dense` alone.
  std::optional<double> most_factor_bytes = {};
  const SchemeType* dense = nullptr;  ///< For the dense parts, in the steps in which some worker has one.
  Code code = {};                     ///< The one in the scheme's own `Cost`.
  std::span<float> error = {};        ///< For a lossy code: what it has rounded away so far, on the device.
};

/// `SchemeType::make`, for a class whose constructor takes the context.
template <class Class>
std::unique_ptr<Scheme> make_scheme(const SchemeContext& context) {
  return std::make_unique<Class>(context);
}

/// What `auto` allows one layer.
struct Budget {
  double factor_bytes = 0;  ///< Of one worker. With more, the busiest link would carry more than under `allreduce`.
  double memory_bytes = 0;
};

struct SchemeType {
  std::string_view name;
  std::unique_ptr<Scheme> (*make)(const SchemeContext& context);
  Cost (*estimate)(const Layer& layer, const CostModel& costs);
  /// Optional. Why `auto` must not choose the scheme for the layer, in the words of the plan, or else nothing.
  std::string_view (*obstacle)(const Layer& layer, const CostModel& costs, const Config& config, Budget budget) = {};

  /// Such a scheme takes only layers with factors, each in a bucket of its own, and multiplies in `finish`. The first
  /// in the list also takes the sparse gradients. Any other scheme is given dense gradients only.
  bool sends_factors = false;

  /// For a scheme that needs servers: makes this rank answer the workers, from now on.
  void (*serve)(const Communicator& workers, const Config& config) = {};
  /// For the one whose servers also hold the parameters under `staleness`.
  std::unique_ptr<StoreClient> (*make_store_client)(const SchemeContext& context) = {};

  [[nodiscard]] bool uses_servers() const { return serve != nullptr; }
};

}  // namespace poseidon

// The inside of a `Session`.
#pragma once

#include <poseidon/session.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/scheme/cost.h"
#include "runtime/job/collectives.h"

namespace poseidon {

class __attribute__((visibility("hidden"))) Session::State {
 public:
  explicit State(const Settings& settings)
      : job(std::make_shared<Job>(settings)), collectives(std::make_shared<Collectives>(*job)) {
    job->engine().before_mpi_ends([&job = *job] { close(job); });
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  void close() const { close(*job); }
  static void close(Job& job);
  [[nodiscard]] const Communicator& my_kind() const { return job->is_server() ? job->servers() : job->workers(); }
  /// How many of the first `members` of this rank's kind are on its host.
  [[nodiscard]] int neighbours_among(int members) const;
  Model add_model(Device& device, std::vector<Parameter> parameters);
  Store add_store(const std::vector<Parameter>& parameters, std::int64_t first_step);

  std::shared_ptr<Job> job;
  std::shared_ptr<Collectives> collectives;
  bool has_joined_gpus = false;
  std::optional<Rates> rates;
  std::optional<GpuRates> gpu_rates;
};

}  // namespace poseidon

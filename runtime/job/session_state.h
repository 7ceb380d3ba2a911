// The inside of a `Session`. Its models and checkpoint folders share the job, and may outlive the session.
#pragma once

#include <poseidon/session.h>

#include "runtime/job/job.h"

namespace poseidon {

class __attribute__((visibility("hidden"))) Session::State {
 public:
  explicit State(const Settings& settings) : job(std::make_shared<Job>(settings)) {}

  /// The new model takes over what an `earlier` one has not sent yet.
  Model add_model(std::vector<Parameter> parameters, const std::optional<Gpu>& gpu, const Model* earlier = nullptr);
  /// Collectives, which do their work once. A checkpoint may be resumed between the two.
  void measure_gpus(Device& gpu);
  void size_gpu_calls(Device& gpu);

  std::shared_ptr<Job> job;
  std::optional<GpuRates> gpu_rates;
};

}  // namespace poseidon

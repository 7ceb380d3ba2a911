// One worker's whole job: checks the inputs, trains, tests, and on the chief writes the results.
#pragma once

#include <poseidon/poseidon.h>

#include "worker/checkpoints.h"
#include "worker/options.h"

namespace worker {

/// Returns false if the job was asked to stop before its end.
bool train(poseidon::Session& session, const Options& options);

struct Ending {
  Position next;
  bool is_early = false;  ///< The job was asked to stop.
  std::optional<double> median_step_ms;
  std::int64_t trained_samples = 0;  ///< By this worker.
};

/// Trains from the checkpoint's step on, and saves at intervals. Afterwards all workers hold the same finite weights.
Ending run_steps(poseidon::Session& session, const Options& options, const Samples& samples, Network& network,
                 Checkpoints& checkpoints);

[[noreturn]] void diverged(std::string_view what, std::int64_t step, const Options& options);

}  // namespace worker

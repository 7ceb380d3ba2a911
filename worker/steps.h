// The training loop.
#pragma once

#include <poseidon/poseidon.h>

#include "worker/checkpoints.h"
#include "worker/results.h"

namespace worker {

struct Ending {
  Position next;
  bool is_early = false;  ///< The job was asked to stop.
};

/// Trains from the checkpoint's step on, and saves at intervals. Afterwards all workers hold the same finite weights.
Ending run_steps(poseidon::Session& session, const Options& options, const Samples& samples, Network& network,
                 Checkpoints& checkpoints, Report& report);

[[noreturn]] void diverged(std::string_view what, std::int64_t step, const Options& options);

}  // namespace worker

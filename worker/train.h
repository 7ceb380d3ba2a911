// One worker's whole job: checks the inputs, trains, tests, and on the chief writes the results.
#pragma once

#include <poseidon/poseidon.h>

#include "worker/options.h"

namespace worker {

/// Returns false if the job was asked to stop before its end.
bool train(poseidon::Session& session, const Options& options);

}  // namespace worker

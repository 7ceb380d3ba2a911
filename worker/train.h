#pragma once

#include <poseidon/poseidon.h>

#include "worker/options.h"

namespace worker {

/// One worker's whole job: checks the inputs, trains, tests, and on the chief writes the results.
void train(poseidon::Session& session, const Options& options);

}  // namespace worker

#pragma once

#include "runtime/collectives.h"
#include "runtime/cost.h"

namespace poseidon {

/// Measures the cluster, in a fraction of a second. Every worker calls it, and gets the same figures.
Rates measure_rates(Job& job, Collectives& collectives);

}  // namespace poseidon

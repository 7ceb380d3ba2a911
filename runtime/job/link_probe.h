// Measures the links between the workers' hosts.
#pragma once

#include "core/scheme/cost.h"
#include "runtime/job/job.h"

namespace poseidon {

/// A collective. Fills in the latency, the link's rate and what there is to say of sites. It also tells the job's
/// workers their sites, and paces the transport.
void measure_links(Job& job, Rates& rates);

}  // namespace poseidon

#pragma once

#include <vector>

#include "core/base/clock.h"
#include "core/transport/transport.h"

namespace poseidon {

/// Every rank runs it. The chief learns by how much each rank's clock is ahead of its own, to within half of the
/// shortest of a few round trips.
Task compare_clocks(Transport& transport, int chief, std::vector<Clock::duration>& offsets);

}  // namespace poseidon

// Tells the chief by how much each rank's clock is ahead of its own, to within half of the shortest of a few round
// trips. Every rank runs the task.
#pragma once

#include <vector>

#include "core/base/clock.h"
#include "core/transport/transport.h"

namespace poseidon {

Task compare_clocks(Transport& transport, int chief, std::vector<Clock::duration>& offsets);

}  // namespace poseidon

#pragma once

#include <vector>

#include "core/device/device.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// Worker k's `parts[k]`, on the device, goes to all the others: over NCCL, or else straight to each of them.
Task send_to_all(const Communicator& workers, Device& device, MessageId id, Priority priority,
                 std::vector<Bytes> parts);

}  // namespace poseidon

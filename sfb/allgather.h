#pragma once

#include <vector>

#include "core/device/device.h"
#include "core/transport/communicator.h"
#include "sfb/tensor_pack.h"

namespace poseidon {

/// Worker k's `parcels[k]`, which `labels[k]` describes, goes to all the others: over NCCL, or else straight to each.
Task send_to_all(const Communicator& workers, Device& device, MessageId id, Priority priority,
                 std::vector<Parcel>& parcels, std::vector<ConstBytes> labels, std::uint64_t& bytes_sent);

}  // namespace poseidon

// An allgather of unequal parts: worker k's `packs[k]`, which `layouts[k]` describes, goes to all the other workers.
#pragma once

#include <vector>

#include "core/device/device.h"
#include "core/transport/communicator.h"
#include "sfb/tensor_pack.h"

namespace poseidon {

Task allgather_packs(const Communicator& workers, Device& device, MessageId id, Priority priority,
                     std::vector<TensorPack>& packs, std::vector<ConstBytes> layouts, std::uint64_t& bytes_sent);

}  // namespace poseidon

// What the scheme `allreduce` costs, and the choices among its algorithms that follow from that.
#pragma once

#include "core/base/bytes.h"
#include "core/scheme/cost.h"
#include "core/transport/tree.h"

namespace poseidon {

/// Beyond this, the copies of a swap take longer than the hop that it saves.
constexpr std::size_t most_swapped_bytes = 128 * kibibyte;

/// The order of the sums depends on it, so it goes by nothing that is measured.
constexpr bool goes_by_halving(std::size_t size_bytes, int workers) {
  return workers > most_members_without_tree && size_bytes <= workers * 16 * kibibyte;
}

Cost estimate_allreduce(const Layer& layer, const CostModel& costs);

}  // namespace poseidon

// Ways to reduce-scatter and allgather in place. Within one site, a worker sends 2(P-1)/P of the values.
// Each adds what it sends to `bytes_sent`, and may start ahead of the roll call unless its coder needs the weights.
// At least two workers take part, and at least one contributes.
#pragma once

#include <cstdint>
#include <functional>

#include "allreduce/coders.h"
#include "core/scheme/scheme.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// Partial sums go round a ring. Each link carries one steady stream, and a host's link is crossed once.
Task ring_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent);

/// Each worker owns a share, and gets the others' values for it directly. No partial sum travels, so none is rounded
/// to a 16-bit type.
Task direct_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent);

/// The same with codes in place of the values. A value is coded once on its way to the owner, and once on its way back.
Task coded_allreduce(const Communicator& workers, const Round& round, std::size_t count, Coder& coder,
                     std::uint64_t& bytes_sent);

/// Two workers send each other all values, in one hop. Each then adds twice as many as in a ring.
Task swap_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent);

/// In about 2 log₂ P hops, for tensors so small that the ring's hops would take longer than their bytes.
Task halving_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent);

constexpr std::size_t site_block_values = coded_run_values;
/// An allreduce among one worker of each site. `first` is where their `sums` start among all values.
using AmongRelays = std::function<Task(const Communicator& relays, const Round& round, Tensor sums, std::size_t first)>;

/// Sums within each site, and then among the sites. `share` is the part of the sums' bytes that crosses.
Task site_allreduce(const Communicator& workers, const Round& round, Tensor values, AmongRelays among_relays,
                    double share, std::uint64_t& bytes_sent);

}  // namespace poseidon

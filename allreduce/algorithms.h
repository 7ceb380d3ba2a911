// Three ways to reduce-scatter and allgather in place. In each, a worker sends 2(P-1)/P of the values.
// Each adds what it sends to `bytes_sent`. At least two workers take part, and at least one contributes.
#pragma once

#include <cstdint>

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

}  // namespace poseidon

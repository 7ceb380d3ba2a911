// The scheme `sfb`: sufficient factor broadcasting.
#pragma once

#include <memory>
#include <optional>

#include "core/device/device.h"
#include "core/scheme/scheme.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// Every worker sends its factors to all the others, and each rebuilds the mean from them.
/// `dense` carries the dense parts, in the steps in which some worker has one. With `most_bytes`, a step in which
/// any worker has a dense part, or larger factors than that, goes by `dense` alone.
std::unique_ptr<Scheme> make_sfb_scheme(const Communicator& workers, Device& device, FactorKind kind,
                                        std::optional<double> most_bytes, std::unique_ptr<Scheme> dense);

/// Every worker sends the rows of its sparse gradient to all the others, and they stay rows.
std::unique_ptr<Scheme> make_sparse_scheme(const Communicator& workers, Device& device);

}  // namespace poseidon

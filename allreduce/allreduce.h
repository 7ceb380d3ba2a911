// The scheme `allreduce`.
#pragma once

#include <memory>

#include "core/device/device.h"
#include "core/scheme/scheme.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// The workers sum among themselves. On the host it takes any type and operation, so it also serves
/// `Session::allreduce`.
std::unique_ptr<Scheme> make_allreduce_scheme(const Communicator& workers, Device& device, FactorKind kind);

}  // namespace poseidon

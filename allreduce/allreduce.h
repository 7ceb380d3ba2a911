#pragma once

#include <memory>

#include "core/communicator.h"
#include "core/scheme.h"

namespace poseidon {

/// The workers sum among themselves. It takes any type and operation, so it also serves `Session::allreduce`.
std::unique_ptr<Scheme> make_allreduce_scheme(const Communicator& workers, FactorKind kind);

}  // namespace poseidon

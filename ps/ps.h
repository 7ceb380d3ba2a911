// The parts of the scheme `ps` that have files of their own.
#pragma once

#include "core/scheme/scheme_type.h"

namespace poseidon {

/// Every tensor of a store is spread over all servers.
std::unique_ptr<StoreClient> make_ps_store(const SchemeContext& context);

/// Makes this rank sum the blocks that the workers send it, from now on.
void start_server(const Communicator& workers, const Config& config);
/// Makes this rank hold the parameters that the workers give it, from now on.
void start_store_server(const Communicator& workers, const Config& config);

}  // namespace poseidon

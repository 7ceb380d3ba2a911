// The scheme `ps`, and the parameter servers for it and for asynchronous training.
#pragma once

#include <memory>

#include "core/device/device.h"
#include "core/scheme/scheme.h"
#include "core/scheme/store_client.h"
#include "core/settings/config.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// Blocks go to the servers that own them, and their mean comes back.
std::unique_ptr<Scheme> make_ps_scheme(const Communicator& workers, const Communicator& servers, const Config& config,
                                       Device& device, FactorKind kind);

/// Every tensor of a store is spread over all servers.
std::unique_ptr<StoreClient> make_ps_store(const Communicator& workers, const Communicator& servers,
                                           const Config& config);

/// Makes this rank sum the blocks that the workers send it, from now on.
void start_server(const Communicator& workers, const Config& config);
/// Makes this rank hold the parameters that the workers give it, from now on.
void start_store_server(const Communicator& workers, const Config& config);

}  // namespace poseidon

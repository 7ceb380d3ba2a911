// The runtime's one door to the schemes.
#pragma once

#include <memory>

#include "core/communicator.h"
#include "core/config.h"
#include "core/device.h"
#include "core/scheme.h"
#include "core/store_client.h"

namespace poseidon {

std::unique_ptr<Scheme> make_scheme(SchemeKind scheme, FactorKind factors, Device& device, const Communicator& workers,
                                    const Communicator& servers, const Config& config,
                                    std::optional<double> most_factor_bytes = {});

std::unique_ptr<StoreClient> make_store_client(const Communicator& workers, const Communicator& servers,
                                               const Config& config);

void start_serving(const Communicator& workers, const Config& config);

}  // namespace poseidon

// The runtime's one door to the schemes.
#pragma once

#include <memory>

#include "core/device/device.h"
#include "core/scheme/scheme.h"
#include "core/scheme/store_client.h"
#include "core/settings/config.h"
#include "core/transport/communicator.h"

namespace poseidon {

std::unique_ptr<Scheme> make_scheme(SchemeKind scheme, FactorKind factors, Device& device, const Communicator& workers,
                                    const Communicator& servers, const Config& config,
                                    std::optional<double> most_factor_bytes = {});

std::unique_ptr<StoreClient> make_store_client(const Communicator& workers, const Communicator& servers,
                                               const Config& config);

void start_serving(const Communicator& workers, const Config& config);

}  // namespace poseidon

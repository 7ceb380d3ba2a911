#pragma once

#include <string>

#include "core/settings/config.h"

namespace poseidon::launcher {

/// Has the programs that start with this environment listen only on `networks`: see launcher/preload/bind.h.
void confine(Environment& environment, const std::string& networks);

}  // namespace poseidon::launcher

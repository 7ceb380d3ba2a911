#pragma once

#include <poseidon/poseidon.h>

#include <string>

namespace worker {

/// Every worker gives its facts, one a line. If any differs from the chief's, all throw with both sides.
void require_agreement(poseidon::Session& session, std::string facts);

}  // namespace worker

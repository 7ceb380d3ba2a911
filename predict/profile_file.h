// Reads a profile, or the one in a trace. Throws Error with the file, the place and the cause.
#pragma once

#include <string>

#include "runtime/trace/profile.h"

namespace poseidon {

Profile read_profile(const std::string& path);

}  // namespace poseidon

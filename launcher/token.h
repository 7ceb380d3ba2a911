// The secret by which a job's processes know one another.
#pragma once

#include <string>
#include <string_view>

namespace poseidon::launcher {

constexpr const char* token_variable = "POSEIDON_TOKEN";

/// The user's own, from the variable, or else a random one.
std::string job_token(const std::string& given);

/// Takes as long for a near miss as for a wide one.
bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace poseidon::launcher

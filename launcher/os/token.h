// The secret by which a job's processes know one another, and the one that can only read its status.
#pragma once

#include <string>
#include <string_view>

namespace poseidon::launcher {

constexpr const char* token_variable = "POSEIDON_TOKEN";

/// The user's own, from the variable, or else a random one.
std::string job_token(const std::string& given);

/// 64 hexadecimal digits, from which neither the token nor its secret for another purpose follows.
std::string derive_secret(std::string_view token, std::string_view purpose);

/// The *read token*, which the master takes over plain HTTP. That of a read token is itself.
std::string read_token_of(const std::string& token);

}  // namespace poseidon::launcher

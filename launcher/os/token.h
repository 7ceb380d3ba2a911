// The secret by which a job's processes know one another, and the one that can only read its status.
#pragma once

#include <string>
#include <string_view>

namespace poseidon::launcher {

constexpr const char* token_variable = "POSEIDON_TOKEN";

/// The user's own, from the variable, or else a random one.
std::string job_token(const std::string& given);

struct JobTokens {
  /// The user's, or a random one.
  std::string token;
  /// What the keepers prove that they have. If it is not the token, the token can only read.
  std::string key;

  /// The tasks of a meeting share the token already. Elsewhere, a token that the user knows may have been sent in
  /// clear.
  static JobTokens make(const std::string& given, bool is_meeting);
};

/// 64 hexadecimal digits, from which neither the token nor its secret for another purpose follows.
std::string derive_secret(std::string_view token, std::string_view purpose);

/// The *read token*, which the master takes over plain HTTP. That of a read token is itself.
std::string read_token_of(const std::string& token);

/// Takes as long for a near miss as for a wide one.
bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace poseidon::launcher

#include "launcher/os/credentials.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

constexpr auto secret_words =
    std::to_array<std::string_view>({"key", "keys", "pass", "auth", "pat", "jwt", "dsn", "sig", "signature", "cookie",
                                     "webhook", "headers", "creds", "secrets", "bearer", "authorization"});
/// Also as the end of a word: PGPASSWORD.
constexpr auto secret_endings =
    std::to_array<std::string_view>({"token", "secret", "password", "passwd", "passphrase", "credential", "credentials",
                                     "apikey", "accesskey", "secretkey", "privatekey"});
/// Such a variable only says where the secret is.
constexpr auto place_words = std::to_array<std::string_view>({"path", "file", "dir"});
constexpr auto switch_values =
    std::to_array<std::string_view>({"", "0", "1", "true", "false", "yes", "no", "on", "off"});

/// As in https://me:word@host, https://token@host and https://host/?api_key=word.
bool has_secret_url(std::string_view value) {
  for (std::size_t at = 0; (at = value.find("://", at)) != std::string_view::npos;) {
    const std::string_view url = value.substr(at += 3);
    const std::string_view user = url.substr(0, url.find_first_of("@ "));
    const bool has_user = url.substr(user.size()).starts_with('@');
    // A password may have a slash that nobody has encoded.
    if (has_user && (user.find('/') == std::string_view::npos || user.find(':') < user.find('/'))) return true;
    for (const std::string& parameter : split(url.substr(std::min(url.find('?'), url.size())), '&')) {
      if (is_credentials_name(parameter.substr(0, parameter.find('=')))) return true;
    }
  }
  return false;
}

}  // namespace

bool is_credentials_name(std::string_view name) {
  if (name.starts_with("TF_VAR_") || name.starts_with("TF_CLI_ARGS") || name == "TF_ENCRYPTION") return true;
  const Words words = words_of_name(name);
  if (words.empty() || std::ranges::count(place_words, words.back()) > 0) return false;
  return std::ranges::any_of(words, [](const std::string& word) {
    return std::ranges::count(secret_words, word) > 0 ||
           std::ranges::any_of(secret_endings, [&](std::string_view ending) { return word.ends_with(ending); });
  });
}

bool is_credential(std::string_view name, std::string_view value) {
  if (name.starts_with("TF_VAR_")) return true;
  std::error_code ignored;
  const bool is_file = value.starts_with('/') && std::filesystem::exists(value, ignored);
  if (is_file || std::ranges::count(switch_values, lowercase(value)) > 0) return false;
  return is_credentials_name(name) || has_secret_url(value);
}

}  // namespace poseidon::launcher

#include "launcher/os/token.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <poseidon/error.h>
#include <unistd.h>

#include <array>

#include "launcher/os/descriptor.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

std::string job_token(const std::string& given) {
  if (given.size() > 256 || !is_plain(given)) {
    throw Error("POSEIDON_TOKEN must be at most 256 letters, digits and characters from _./:,+-=@");
  }
  if (!given.empty()) return given;
  std::array<unsigned char, 16> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) throw_errno("cannot make the job's token");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string derive_secret(std::string_view token, std::string_view purpose) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), digest.data(), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string read_token_of(const std::string& token) {
  constexpr std::string_view mark = "read-";
  constexpr std::size_t digits = 32;
  if (token.starts_with(mark) && token.size() == mark.size() + digits) return token;
  return std::string(mark) + derive_secret(token, "status").substr(0, digits);
}

}  // namespace poseidon::launcher

#include "launcher/token.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poseidon/error.h>
#include <unistd.h>

#include <array>

#include "launcher/descriptor.h"
#include "launcher/text.h"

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

bool is_same_secret(std::string_view given, std::string_view secret) {
  std::size_t difference = given.size() ^ secret.size();
  for (std::size_t at = 0; at < given.size(); ++at) difference |= given[at] ^ secret[at % secret.size()];
  return difference == 0;
}

}  // namespace poseidon::launcher

// A socket can be bound to one address only. This narrows one that listens on all of them.
#pragma once

#include <netinet/in.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace poseidon::launcher {

/// This host's IPv4 addresses on the job's networks, in the host's byte order.
struct JobAddresses {
  static constexpr std::size_t most = 64;
  std::array<std::uint32_t, most> ips{};
  std::size_t count = 0;

  [[nodiscard]] bool is_this_machine_only() const { return count == 0 || (count == 1 && ips[0] == INADDR_LOOPBACK); }
};

/// The program then sees only callers that are on this machine, or that call one of the addresses. Returns 0 or -1.
int admit_only(int socket, const JobAddresses& addresses);

}  // namespace poseidon::launcher

#include "core/keeper/connections.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>

#include "core/keeper/status_page.h"

namespace poseidon {
namespace {

constexpr int tcp_rto_max_ms = 44;  // Older headers lack its name.
constexpr int tcp_established = 1;  // The header with its name clashes with the one that has all of `tcp_info`.
constexpr double first_pause_s = 0.2;
constexpr int longest_pause_s = 120;
/// Longer than from one heartbeat to the next.
constexpr double shortest_outage_s = 1.5;

/// Linux closes a connection after this many probes without an answer, however soon they follow one another.
double time_for_all_probes_s(double pause_limit_s) {
  constexpr int probes = 15;
  double total_s = 0;
  for (int probe = 0; probe < probes; ++probe) total_s += std::min(std::ldexp(first_pause_s, probe), pause_limit_s);
  return total_s;
}

std::optional<tcp_info> tcp_info_of(int socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 ? std::optional(info) : std::nullopt;
}

std::map<ino_t, int> open_connections() {
  std::map<ino_t, int> sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int file = std::stoi(entry.path().filename());
    const std::optional<tcp_info> info = tcp_info_of(file);
    struct stat status {};
    if (info && info->tcpi_state == tcp_established && fstat(file, &status) == 0) sockets[status.st_ino] = file;
  }
  return sockets;
}

void send_to_keeper(const std::vector<int>& sockets) {
  const StatusPage& page = own_status_page();
  if (!page.has_keeper) return;
  sockaddr_un address{AF_UNIX, {}};
  std::ranges::copy(page.keepers_address, address.sun_path);
  const int line = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  for (std::size_t first = 0; first < sockets.size(); first += sockets_per_message) {
    const std::size_t size_bytes = std::min(sockets.size() - first, sockets_per_message) * sizeof(int);
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sockets_per_message * sizeof(int))> control{};
    msghdr message{};
    message.msg_name = &address;
    message.msg_namelen = offsetof(sockaddr_un, sun_path) + sizeof(page.keepers_address);
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(size_bytes);
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(size_bytes);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &sockets[first], size_bytes);
    sendmsg(line, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
  close(line);
}

}  // namespace

void shorten_retries(int socket, double timeout_s) {
  int pause_s = 1;
  while (pause_s < longest_pause_s && time_for_all_probes_s(pause_s) < timeout_s + pause_s) ++pause_s;
  const int pause_ms = pause_s * 1000;
  setsockopt(socket, IPPROTO_TCP, tcp_rto_max_ms, &pause_ms, sizeof(pause_ms));
  // Linux would give up sooner for it.
  const int never_ms = INT_MAX;
  setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &never_ms, sizeof(never_ms));
}

Connections::Connections() : earlier_(open_connections()) {}

void Connections::adopt(double timeout_s) {
  for (const auto& [inode, socket] : open_connections()) {
    if (earlier_.contains(inode)) continue;
    shorten_retries(socket, timeout_s);
    sockets_.push_back(socket);
  }
  limit_unsent(most_unsent_bytes_);
  send_to_keeper(sockets_);
}

double Connections::retry_pause_s() const {
  double pause_s = 0;
  for (const int socket : sockets_) {
    const std::optional<tcp_info> info = tcp_info_of(socket);
    int unanswered_bytes = 0;
    if (!info || ioctl(socket, SIOCOUTQ, &unanswered_bytes) != 0 || unanswered_bytes == 0) continue;
    const double outage_s = info->tcpi_last_ack_recv / 1000.0;
    if (outage_s < shortest_outage_s) continue;
    // This side's pause says nothing of the peer's. Neither is much longer than the outage so far.
    int limit_ms = longest_pause_s * 1000;
    socklen_t size = sizeof(limit_ms);
    getsockopt(socket, IPPROTO_TCP, tcp_rto_max_ms, &limit_ms, &size);
    pause_s = std::max(pause_s, std::min(outage_s + shortest_outage_s, limit_ms / 1000.0));
  }
  return pause_s;
}

void Connections::limit_unsent(std::size_t size_bytes) {
  most_unsent_bytes_ = size_bytes;
  const auto limit = static_cast<int>(size_bytes);
  for (const int socket : sockets_) setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &limit, sizeof(limit));
}

double Connections::round_trip_s() const {
  std::uint32_t longest_us = 0;
  for (const int socket : sockets_) {
    const std::optional<tcp_info> info = tcp_info_of(socket);
    if (info && info->tcpi_min_rtt != UINT32_MAX) longest_us = std::max(longest_us, info->tcpi_min_rtt);
  }
  return longest_us / 1e6;
}

}  // namespace poseidon

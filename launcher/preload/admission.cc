// The kernel drops the other packets, if it lets this account attach a filter. Newer kernels keep that for root, and
// then `accept` hangs up on the other callers.
#include "launcher/preload/admission.h"

#include <dlfcn.h>
#include <linux/filter.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace poseidon::launcher {
namespace {

int attach_filter(int socket, const JobAddresses& addresses) {
  constexpr std::uint32_t loopback_interface = 1;
  constexpr int destination_offset = 16;
  const auto load = [](std::uint16_t width, int offset) {
    return sock_filter{static_cast<std::uint16_t>(BPF_LD | width | BPF_ABS), 0, 0, static_cast<std::uint32_t>(offset)};
  };
  std::array<sock_filter, 2 * JobAddresses::most + 5> code{};
  std::uint16_t size = 0;
  const auto admit = [&](std::uint32_t value) {
    code[size++] = {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, value};
    code[size++] = {BPF_RET | BPF_K, 0, 0, UINT32_MAX};
  };
  code[size++] = load(BPF_W, SKF_AD_OFF + SKF_AD_IFINDEX);
  admit(loopback_interface);
  code[size++] = load(BPF_W, SKF_NET_OFF + destination_offset);
  for (std::size_t at = 0; at < addresses.count; ++at) admit(addresses.ips[at]);
  code[size++] = {BPF_RET | BPF_K, 0, 0, 0};
  const sock_fprog filter{size, code.data()};
  return setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
}

/// A listening socket that has no filter. Its inode outlasts a `dup` or a `fork`, and no later socket gets it.
struct Listener {
  ino_t inode = 0;
  JobAddresses addresses;
  const Listener* next = nullptr;
};

constinit std::atomic<const Listener*> listeners = nullptr;

const Listener* find_listener(int socket) {
  const Listener* each = listeners;
  struct stat status {};
  if (each == nullptr || fstat(socket, &status) != 0) return nullptr;
  while (each != nullptr && each->inode != status.st_ino) each = each->next;
  return each;
}

/// One end of a connection, with an IPv4 address mapped into IPv6's.
in6_addr end_of(int connection, decltype(&getsockname) ask) {
  sockaddr_in6 address{};
  socklen_t size = sizeof(address);
  ask(connection, reinterpret_cast<sockaddr*>(&address), &size);
  if (address.sin6_family != AF_INET) return address.sin6_addr;
  in6_addr mapped{};
  mapped.s6_addr32[2] = htonl(0xffff);
  mapped.s6_addr32[3] = reinterpret_cast<const sockaddr_in*>(&address)->sin_addr.s_addr;
  return mapped;
}

bool admits(const Listener& listener, int connection) {
  const in6_addr own = end_of(connection, getsockname);
  const in6_addr peer = end_of(connection, getpeername);
  if (IN6_ARE_ADDR_EQUAL(&own, &peer)) return true;
  if (!IN6_IS_ADDR_V4MAPPED(&own)) return false;
  const std::uint32_t called = ntohl(own.s6_addr32[3]);
  const auto& [ips, count] = listener.addresses;
  return called >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET || std::count(ips.begin(), ips.begin() + count, called) > 0;
}

int accept_admitted(int socket, sockaddr* address, socklen_t* size, int flags) {
  const auto system_accept = reinterpret_cast<decltype(&::accept4)>(dlsym(RTLD_NEXT, "accept4"));
  const Listener* const listener = find_listener(socket);
  for (const socklen_t room = size != nullptr ? *size : 0;;) {
    const int connection = system_accept(socket, address, size, flags);
    if (connection < 0 || listener == nullptr || admits(*listener, connection)) return connection;
    close(connection);
    if (size != nullptr) *size = room;
  }
}

}  // namespace

int admit_only(int socket, const JobAddresses& addresses) {
  if (attach_filter(socket, addresses) == 0) return 0;
  struct stat status {};
  void* const memory = fstat(socket, &status) == 0 ? std::malloc(sizeof(Listener)) : nullptr;
  if (memory == nullptr) return -1;
  auto* const listener = new (memory) Listener{status.st_ino, addresses, listeners};
  while (!listeners.compare_exchange_weak(listener->next, listener)) continue;
  return 0;
}

}  // namespace poseidon::launcher

#pragma GCC visibility push(default)
extern "C" {

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int accept(int socket, sockaddr* address, socklen_t* size) {
  return poseidon::launcher::accept_admitted(socket, address, size, 0);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int accept4(int socket, sockaddr* address, socklen_t* size, int flags) {
  return poseidon::launcher::accept_admitted(socket, address, size, flags);
}
}
#pragma GCC visibility pop

// Any program may get this loaded, also one with a C++ library of its own, so it calls the C library alone.
#include "launcher/preload/bind.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "launcher/preload/admission.h"

namespace poseidon::launcher {
namespace {

bool has_ipv4(const ifaddrs& entry) { return entry.ifa_addr != nullptr && entry.ifa_addr->sa_family == AF_INET; }

std::uint32_t ipv4_of(const ifaddrs& entry) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(entry.ifa_addr)->sin_addr.s_addr);
}

/// An address with a label, as "eth0:1", is on the interface before the colon.
bool is_same_interface(const char* one, const char* other) {
  const std::size_t size = std::strcspn(one, ":");
  return size == std::strcspn(other, ":") && std::strncmp(one, other, size) == 0;
}

bool is_on_networks(const ifaddrs& entry, const char* networks) {
  while (*networks != '\0') {
    const std::size_t size = std::strcspn(networks, ",");
    std::array<char, 32> network{};
    if (size < network.size()) std::memcpy(network.data(), networks, size);
    networks += networks[size] == ',' ? size + 1 : size;
    if (char* const slash = std::strchr(network.data(), '/')) {
      *slash = '\0';
      const std::uint64_t difference = ntohl(inet_addr(network.data())) ^ ipv4_of(entry);
      const unsigned long bits = std::strtoul(slash + 1, nullptr, 10);
      if (bits <= 32 && difference >> (32 - bits) == 0) return true;
    } else if (is_same_interface(network.data(), entry.ifa_name)) {
      return true;
    }
  }
  return false;
}

/// The interface's first address on the networks, or null.
const sockaddr* jobs_address_of(const char* interface, const ifaddrs* all, const char* networks) {
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    if (has_ipv4(*entry) && is_same_interface(entry->ifa_name, interface) && is_on_networks(*entry, networks))
      return entry->ifa_addr;
  }
  return nullptr;
}

/// Open MPI takes a subnet to mean an interface. A part of it that sees all of the interface's addresses may tell its
/// peers of any.
JobAddresses addresses_on(const char* networks, bool sees_all = false) {
  JobAddresses found;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return found;
  for (const ifaddrs* entry = all; entry != nullptr && found.count < JobAddresses::most; entry = entry->ifa_next) {
    const sockaddr* const jobs = has_ipv4(*entry) ? jobs_address_of(entry->ifa_name, all, networks) : nullptr;
    if (jobs != nullptr && (sees_all || jobs == entry->ifa_addr)) found.ips[found.count++] = ipv4_of(*entry);
  }
  freeifaddrs(all);
  return found;
}

int system_bind(int socket, const void* address, socklen_t size) {
  const auto next = reinterpret_cast<decltype(&::bind)>(dlsym(RTLD_NEXT, "bind"));
  return next(socket, static_cast<const sockaddr*>(address), size);
}

/// A call of `bind` for every interface.
struct WideBind {
  int socket;
  sa_family_t family;
  in_port_t port;

  [[nodiscard]] int to_ipv4(std::uint32_t ip) const {
    const sockaddr_in address{AF_INET, port, {htonl(ip)}, {}};
    if (family == AF_INET) return system_bind(socket, &address, sizeof(address));
    in6_addr mapped{};
    if (ip != INADDR_ANY) mapped.s6_addr32[2] = htonl(0xffff);
    mapped.s6_addr32[3] = htonl(ip);
    return to_ipv6(mapped);
  }

  [[nodiscard]] int to_ipv6(const in6_addr& ip) const {
    const sockaddr_in6 address{AF_INET6, port, 0, ip, 0};
    return system_bind(socket, &address, sizeof(address));
  }
};

int bind_for_open_mpi(const WideBind& call, const JobAddresses& addresses) {
  if (call.family == AF_INET && addresses.count == 1) return call.to_ipv4(addresses.ips[0]);
  if (call.family == AF_INET) return admit_only(call.socket, addresses) != 0 ? -1 : call.to_ipv4(INADDR_ANY);
  // Jobs use IPv4. A container may have no IPv6 address at all.
  const int yes = 1;
  setsockopt(call.socket, IPPROTO_IP, IP_FREEBIND, &yes, sizeof(yes));
  return call.to_ipv6(in6addr_loopback);
}

/// A script may have set the two variables itself, or may use neither.
int bind_for_torch(const WideBind& call, const JobAddresses& addresses) {
  if (addresses.is_this_machine_only() && admit_only(call.socket, {}) != 0) return -1;
  const char* const host = std::getenv("MASTER_ADDR");
  const char* const port = std::getenv("MASTER_PORT");
  in_addr ip{};
  const bool is_named = host != nullptr && port != nullptr && std::strtol(port, nullptr, 10) == ntohs(call.port) &&
                        inet_pton(AF_INET, host, &ip) == 1;
  // Behind a NAT, the address that the others call is not this host's.
  return is_named && call.to_ipv4(ntohl(ip.s_addr)) == 0 ? 0 : call.to_ipv4(INADDR_ANY);
}

const char* file_of(const void* code) {
  Dl_info info{};
  return dladdr(code, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

bool is_wide(const sockaddr* address, socklen_t size) {
  if (address == nullptr || size < sizeof(sockaddr_in)) return false;
  if (address->sa_family == AF_INET)
    return reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr == INADDR_ANY;
  return address->sa_family == AF_INET6 && size >= sizeof(sockaddr_in6) &&
         IN6_IS_ADDR_UNSPECIFIED(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

int bind_for(const void* caller, int socket, const sockaddr* address, socklen_t size) {
  const char* const networks = std::getenv(networks_variable);
  if (networks == nullptr || !is_wide(address, size)) return system_bind(socket, address, size);
  const WideBind call{socket, address->sa_family, reinterpret_cast<const sockaddr_in*>(address)->sin_port};
  const char* const file = file_of(caller);
  for (const char* name : {"/mca_btl_tcp", "/mca_oob_tcp", "/libopen-pal", "/libopen-rte"}) {
    if (std::strstr(file, name) != nullptr) return bind_for_open_mpi(call, addresses_on(networks));
  }
  if (std::strstr(file, "/libprrte") != nullptr)
    return bind_for_open_mpi(call, addresses_on(networks, /*sees_all=*/true));
  if (std::strstr(file, "/libtorch") != nullptr) return bind_for_torch(call, addresses_on(networks));
  return system_bind(socket, address, size);
}

/// Open MPI 4 tells its peers of one address of an interface and calls them from another, which they turn away. So this
/// leaves each interface only the job's address, in the kernel's answer to SIOCGIFCONF or SIOCGIFADDR.
void show_one_address(unsigned long request, void* answer, const char* networks) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return;
  if (request == SIOCGIFADDR) {
    ifreq& entry = *static_cast<ifreq*>(answer);
    if (const sockaddr* const jobs = jobs_address_of(entry.ifr_name, all, networks)) entry.ifr_addr = *jobs;
  } else if (ifconf& list = *static_cast<ifconf*>(answer); list.ifc_req != nullptr) {
    ifreq* kept = list.ifc_req;
    for (const ifreq* entry = kept; entry < list.ifc_req + list.ifc_len / sizeof(ifreq); ++entry) {
      const sockaddr* const jobs = jobs_address_of(entry->ifr_name, all, networks);
      if (jobs == nullptr || std::memcmp(jobs, &entry->ifr_addr, offsetof(sockaddr_in, sin_zero)) == 0)
        *kept++ = *entry;
    }
    list.ifc_len = static_cast<int>((kept - list.ifc_req) * sizeof(ifreq));
  }
  freeifaddrs(all);
}

int ioctl_for(const void* caller, int file, unsigned long request, void* argument) {
  static constinit std::atomic<void*> next = nullptr;
  if (next == nullptr) next = dlsym(RTLD_NEXT, "ioctl");
  const auto system_ioctl = reinterpret_cast<decltype(&::ioctl)>(next.load());
  const char* const networks =
      request == SIOCGIFADDR || request == SIOCGIFCONF ? std::getenv(networks_variable) : nullptr;
  if (networks == nullptr || std::strstr(file_of(caller), "/libopen-pal") == nullptr)
    return system_ioctl(file, request, argument);

  // A list that fills its buffer stays so, and Open MPI asks again with a larger one.
  const int* const size = request == SIOCGIFCONF ? &static_cast<ifconf*>(argument)->ifc_len : nullptr;
  const int room = size != nullptr ? *size : 0;
  const int result = system_ioctl(file, request, argument);
  if (result == 0 && (size == nullptr || *size < room)) show_one_address(request, argument, networks);
  return result;
}

}  // namespace

const char* bind_library_path() { return file_of(reinterpret_cast<const void*>(&file_of)); }

}  // namespace poseidon::launcher

#pragma GCC visibility push(default)
extern "C" {

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  return poseidon::launcher::bind_for(__builtin_return_address(0), socket, address, size);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int ioctl(int file, unsigned long request, ...) noexcept {
  std::va_list rest;
  va_start(rest, request);
  void* const argument = va_arg(rest, void*);
  va_end(rest);
  return poseidon::launcher::ioctl_for(__builtin_return_address(0), file, request, argument);
}

/// Without this, a program with AddressSanitizer refuses to start behind a preloaded library.
const char* __asan_default_options() { return "verify_asan_link_order=0"; }  // NOLINT(readability-identifier-naming)
}
#pragma GCC visibility pop

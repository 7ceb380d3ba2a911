#include "launcher/net/network.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <future>
#include <memory>
#include <thread>

#include "core/base/clock.h"
#include "core/keeper/connections.h"
#include "launcher/job/cluster.h"

namespace poseidon::launcher {
namespace {

std::uint32_t network_of(const std::string& ip, int prefix) {
  return prefix == 0 ? 0 : ntohl(inet_addr(ip.c_str())) & ~std::uint32_t{0} << (32 - prefix);
}

/// Empty for a family other than IPv4 and IPv6.
std::string ip_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

Words resolve(const std::string& host, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  Words ips;
  for (; found != nullptr; found = found->ai_next) ips.push_back(ip_of(found->ai_addr));
  return ips;
}

/// A look-up cannot be interrupted, so one that takes too long is left behind on its thread.
Words resolve_within(const std::string& host, double patience_s) {
  if (patience_s <= 0) return {};
  std::packaged_task<Words()> lookup([host] { return resolve(host, 0); });
  std::future<Words> ips = lookup.get_future();
  std::thread(std::move(lookup)).detach();
  return ips.wait_for(std::chrono::duration<double>(patience_s)) == std::future_status::ready ? ips.get() : Words();
}

/// It fails only on a connection that has ended, which its reader will find.
void set_option(int socket, int level, int name, int value) { setsockopt(socket, level, name, &value, sizeof(value)); }

Descriptor tcp_socket(int flags) {
  return {socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "cannot make a socket"};
}

sockaddr_in socket_address(const std::string& ip, int port) {
  return {AF_INET, htons(static_cast<std::uint16_t>(port)), {inet_addr(ip.c_str())}, {}};
}

/// Returns the port.
int bind_to(const Descriptor& socket, const std::string& ip, int port) {
  sockaddr_in address = socket_address(ip, port);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  const std::string what = port == 0 ? "cannot listen on a port" : fmt::format("cannot listen on port {}", port);
  if (bind(socket.get(), generic, size) != 0) throw_errno(what);
  getsockname(socket.get(), generic, &size);
  return ntohs(address.sin_port);
}

}  // namespace

std::string Address::text() const { return fmt::format("{}/{}/{}", interface, ip, prefix); }
bool Address::is_ipv4() const { return ip.find(':') == std::string::npos; }
bool Address::is_loopback() const { return ip.starts_with("127.") || ip == "::1"; }

std::string Address::subnet() const {
  // Some clouds give each host a /32, which Open MPI 4 would take to match every interface.
  const int bits = prefix == 32 ? 24 : prefix;
  const std::uint32_t first = network_of(ip, bits);
  return fmt::format("{}.{}.{}.{}/{}", first >> 24, first >> 16 & 255, first >> 8 & 255, first & 255, bits);
}

bool Address::is_on(const std::string& network) const {
  if (!is_ipv4()) return false;
  const std::size_t slash = network.find('/');
  if (slash == std::string::npos) return network == interface;
  const int bits = std::stoi(network.substr(slash + 1));
  return network_of(ip, bits) == network_of(network.substr(0, slash), bits);
}

bool is_outer_ipv4(const std::string& host) {
  in_addr address{};
  return inet_pton(AF_INET, host.c_str(), &address) == 1 && address.s_addr != 0 && !Address{"", host}.is_loopback();
}

std::vector<Address> own_addresses() {
  ifaddrs* entry = nullptr;
  if (getifaddrs(&entry) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(entry, freeifaddrs);
  std::vector<Address> addresses;
  for (; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    Address address{entry->ifa_name, ip_of(entry->ifa_addr)};
    if (address.ip.empty()) continue;
    if (address.is_ipv4())
      address.prefix = std::popcount(reinterpret_cast<sockaddr_in*>(entry->ifa_netmask)->sin_addr.s_addr);
    addresses.push_back(address);
  }
  return addresses;
}

std::optional<Address> address_on(const std::vector<Address>& addresses, const Words& networks) {
  for (const std::string& network : networks) {
    const auto found = std::ranges::find_if(addresses, [&](const Address& address) { return address.is_on(network); });
    if (found != addresses.end()) return *found;
  }
  return std::nullopt;
}

std::set<std::string> own_names_among(const Words& hosts, double lookup_s) {
  const std::vector<Address> addresses = own_addresses();
  const auto is_own = [&](const std::string& ip) {
    return Address{"", ip}.is_loopback() || std::ranges::find(addresses, ip, &Address::ip) != addresses.end();
  };
  const std::string hostname = own_hostname();
  const auto start = Clock::now();
  std::set<std::string> own;
  for (const std::string& host : hosts) {
    Words ips = host == this_host ? Words{"127.0.0.1"} : resolve(host, AI_NUMERICHOST);
    if (ips.empty()) ips = resolve_within(host, lookup_s - seconds_since(start));
    // A clone has its original's hostname, and then that name leads to the original.
    if (ips.empty() ? host == hostname : std::ranges::any_of(ips, is_own)) own.insert(host);
  }
  return own;
}

Words ipv4_addresses_of(const std::string& host) {
  Words ips = resolve_within(host, 5);
  std::erase_if(ips, [](const std::string& ip) { return !Address{"", ip}.is_ipv4(); });
  return ips;
}

Listener::Listener(const std::string& ip, int port) : socket_(tcp_socket(SOCK_NONBLOCK)) {
  set_option(socket_.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  port_ = bind_to(socket_, ip, port);
  if (listen(socket_.get(), SOMAXCONN) != 0) throw_errno(fmt::format("cannot listen on port {}", port_));
}

int free_port() { return bind_to(tcp_socket(0), "0.0.0.0", 0); }

Descriptor Listener::accept() const { return Descriptor(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)); }

void keep_alive(int socket, double timeout_s) {
  constexpr int probe_s = 1;
  constexpr double margin_s = 3;  // Ranks that have a session open notice first, and can say more.
  shorten_retries(socket, timeout_s);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, probe_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, probe_s);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
             static_cast<int>(std::min((timeout_s + margin_s) * 1000, double{INT_MAX})));
}

void send_at_once(int socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

SocketEnds ends_of(int socket) {
  const auto end_by = [socket](auto ask) {
    sockaddr_storage address{};
    socklen_t size = sizeof(address);
    ask(socket, reinterpret_cast<sockaddr*>(&address), &size);
    return ip_of(reinterpret_cast<sockaddr*>(&address));
  };
  return {end_by(getsockname), end_by(getpeername)};
}

Descriptor connect_to(const std::string& ip, int port, int patience_s) {
  Descriptor connection = tcp_socket(0);
  const timeval patience{patience_s, 0};
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  const sockaddr_in address = socket_address(ip, port);
  if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) return connection;
  if (errno == EINPROGRESS) errno = ETIMEDOUT;
  return {};
}

}  // namespace poseidon::launcher

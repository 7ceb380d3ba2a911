#include "launcher/preflight/host_report.h"

#include <fmt/core.h>
#include <poseidon/error.h>

#include <algorithm>

namespace poseidon::launcher {
namespace {

bool is_usable(const Address& address) { return address.is_ipv4() && !address.is_loopback(); }

/// How many other hosts are on the address's subnet. If one has the same address, as with docker0, it leads nowhere.
int neighbours_of(const Address& address, const HostReport& host, std::span<const HostReport> all) {
  int neighbours = 0;
  for (const HostReport& other : all) {
    if (other.is_same_host(host)) continue;
    if (std::ranges::find(other.addresses, address.ip, &Address::ip) != other.addresses.end()) return -1;
    neighbours += address_on(other.addresses, {address.subnet()}) ? 1 : 0;
  }
  return neighbours;
}

}  // namespace

bool HostReport::is_same_host(const HostReport& other) const {
  return hostname == other.hostname && std::ranges::equal(addresses, other.addresses, {}, &Address::ip, &Address::ip);
}

Address choose_address(const HostReport& host, std::span<const HostReport> all, const Words& network) {
  std::vector<Address> usable = host.addresses;
  std::erase_if(usable, [](const Address& address) { return !is_usable(address); });
  if (usable.empty())
    throw Error("has no IPv4 address but loopback; psd_run logs in over IPv6, but runs MPI over IPv4");
  if (!network.empty()) {
    if (const std::optional<Address> address = address_on(usable, network)) return *address;
    Words texts;
    for (const Address& address : usable) texts.push_back(address.text());
    throw Error(fmt::format("has no address on {} ('network'); it has {}", join(network, " or "), join(texts, ", ")));
  }

  const auto login = std::ranges::find(host.addresses, host.login_ip, &Address::ip);
  if (login != host.addresses.end() && is_usable(*login)) return *login;
  // The login came over IPv6, or through a proxy.
  const auto merit = [&](const Address& address) {
    const int neighbours = neighbours_of(address, host, all);
    return std::pair(neighbours >= 0 && login != host.addresses.end() && address.interface == login->interface,
                     neighbours);
  };
  return *std::ranges::max_element(usable, {}, merit);
}

std::string open_mpi_version(const std::string& description) {
  // Under the name of a link, Open MPI 4's mpirun calls itself OpenRTE.
  const std::size_t name = std::min(description.find("Open MPI"), description.find("OpenRTE"));
  const std::size_t first = description.find_first_of("0123456789", name);
  if (first == std::string::npos) return "";
  return description.substr(first, description.find_first_not_of("0123456789.", first) - first);
}

}  // namespace poseidon::launcher

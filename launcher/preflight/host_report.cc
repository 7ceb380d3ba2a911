#include "launcher/preflight/host_report.h"

#include <fmt/core.h>
#include <poseidon/error.h>

#include <algorithm>
#include <set>

#include "launcher/os/variables.h"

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

std::string HostComparison::compare_code(const std::string& host, const CodeFiles& code) {
  if (script_.empty()) script_ = code.script;
  Words names;
  std::string other;
  for (const auto& [name, digest] : code.digests) {
    const Copy& first = files_.try_emplace(name, Copy{host, digest}).first->second;
    if (first.digest == digest) continue;
    names.push_back(shell_quote(name));
    other = first.host;
  }
  if (names.empty()) return "";
  return fmt::format("its {} {} from {} on {}; copy the same version to every host", some_of(names),
                     names.size() == 1 ? "differs" : "differ", names.size() == 1 ? "that" : "those", other);
}

std::string HostComparison::find_missing_script(const CodeFiles& code) const {
  if (script_.empty() || code.digests.contains(script_)) return "";
  return fmt::format("the script {} is missing, which {} has; copy it to every host", shell_quote(script_),
                     files_.at(script_).host);
}

Words HostComparison::compare_variables(const Environment& variables) {
  if (!variables_) variables_ = variables;
  std::set<std::string> names;
  for (const Environment* side : {&variables, &std::as_const(*variables_)}) {
    for (const auto& variable : *side) {
      const std::string mine = value_of(variables, variable.first);
      const std::string firsts = value_of(*variables_, variable.first);
      // Where a cache lies changes no result.
      if (mine != firsts && !mine.starts_with('/') && !firsts.starts_with('/')) names.insert(variable.first);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace poseidon::launcher

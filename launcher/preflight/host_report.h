// What the hosts say of themselves, and what follows from it. Nothing here touches the network.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "launcher/net/network.h"
#include "launcher/os/json_line.h"
#include "launcher/preflight/code_files.h"

namespace poseidon::launcher {

struct HostReport {
  std::string hostname;
  std::string version;
  std::string mpi;  ///< Open MPI's version. Empty where no rank runs.
  std::vector<Address> addresses;
  /// The two ends of the ssh connection, as the host sees them.
  std::string login_ip;
  std::string launcher_ip;
  int free_port = 0;
  Words problems;
  CodeFiles code = {};
  /// The usual libraries', as the host itself sets them. There is no credential among them.
  Environment variables = {};
  std::string cpu_level = {};

  [[nodiscard]] Fields fields() const;
  static HostReport from(const Fields& fields);

  [[nodiscard]] bool is_same_host(const HostReport& other) const;
};

/// The address for the job's traffic: the one on `network` if that is given, and else the one that carried the login,
/// which is known to be routable. `all` includes the host. Throws if there is none.
Address choose_address(const HostReport& host, std::span<const HostReport> all, const Words& network);

/// As in "4.1.4", from what mpirun or the MPI library says of itself. Empty if that is not Open MPI.
std::string open_mpi_version(const std::string& description);

}  // namespace poseidon::launcher

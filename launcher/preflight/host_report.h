// What the hosts say of themselves, and what follows from it. Nothing here touches the network.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/net/network.h"
#include "launcher/preflight/code_files.h"

namespace poseidon::launcher {

/// PyTorch picks its kernels by the CPU's vector instructions, and its optimizers round differently with each set.
/// Workers on unlike CPUs would drift apart, so all are held to the lowest *level* among them.
constexpr const char* cpu_level_variable = "ATEN_CPU_CAPABILITY";
constexpr auto cpu_levels = std::to_array<std::string_view>({"default", "avx2", "avx512"});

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
  std::ptrdiff_t cpu_level = 0;  ///< What PyTorch would use, as its place in `cpu_levels`.

  [[nodiscard]] bool is_same_host(const HostReport& other) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HostReport, hostname, version, mpi, addresses, login_ip, launcher_ip, free_port,
                                   problems, code, variables, cpu_level)

/// The address for the job's traffic: the one on `network` if that is given, and else the one that carried the login,
/// which is known to be routable. `all` includes the host. Throws if there is none.
Address choose_address(const HostReport& host, std::span<const HostReport> all, const Words& network);

/// As in "4.1.4", from what mpirun or the MPI library says of itself. Empty if that is not Open MPI.
std::string open_mpi_version(const std::string& description);

/// It holds each host's report against those that came before.
class HostComparison {
 public:
  /// How the host's code differs, and the remedy. Empty if it does not.
  std::string compare_code(const std::string& host, const CodeFiles& code);
  /// For a host that runs the same command as the others, but lacks its script. Empty if it has it.
  [[nodiscard]] std::string find_missing_script(const CodeFiles& code) const;
  /// The names of the variables that this worker's host has otherwise than the first.
  Words compare_variables(const Environment& variables);

 private:
  struct Copy {
    std::string host;
    std::string digest;
  };

  std::map<std::string, Copy> files_;
  std::string script_;
  std::optional<Environment> variables_;
};

}  // namespace poseidon::launcher

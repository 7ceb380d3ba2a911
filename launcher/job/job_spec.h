// A job's whole description, and its translation for mpirun. Nothing here touches a file, a process or the network.
#pragma once

#include <string>

#include "core/settings/config.h"
#include "launcher/job/cluster.h"
#include "launcher/job/login.h"
#include "launcher/job/mpirun_options.h"
#include "launcher/job/recovery.h"
#include "launcher/job/rendezvous.h"
#include "launcher/job/workload.h"

namespace poseidon::launcher {

constexpr int default_master_port = 5555;

struct Job {
  Cluster cluster;
  Workload workload;
  Config config;
  Login login;
  MpirunOptions options;
  Recovery recovery;
  /// Where the tasks start separately. An evaluator has none.
  std::optional<Meeting> meeting;
  bool is_evaluator = false;
  bool is_in_slurm = false;
  bool has_shared_memory = true;  ///< Whether this host has enough for all ranks.
  std::string mpi;                ///< Open MPI's version. Empty until the hosts have been asked.
  /// By an earlier attempt, whose chief was on another host.
  std::int64_t step_saved_elsewhere = 0;
  /// The launcher's variables that every rank gets.
  Environment forwarded;
  /// Those that a rank gets unless its task has its own.
  Environment defaults;
  /// The credentials that would have travelled, and stay on this host since -x does not name them.
  Environment withheld;
  std::string mpirun = "mpirun";
  std::string program_folder;
  std::string hostname = this_host;  ///< Of the launcher's host. mpirun's "seq" knows it by no other name.
  std::string hostfile = "hostfile";
  /// The subnets between the hosts. Empty until the hosts have been asked.
  Words subnets;
  Endpoint master{"127.0.0.1", default_master_port};
  int reports_port = 0;        ///< Where the master takes the keepers' reports.
  bool has_master_ip = false;  ///< Whether the user has chosen it.
  /// Where the chief may listen for torch.distributed.
  Endpoint rendezvous{"127.0.0.1", 29500};
  /// Where psd_run takes the keepers' events.
  Endpoint launcher{"127.0.0.1"};
};

/// Numbers the other ranks anew. The master, and the last server, move to a host that is left.
void drop_hosts(Job& job, const Words& hosts);

struct MpirunCommand {
  std::string hostfile;
  /// To add to mpirun's environment.
  Environment variables;
  /// Where Open MPI may listen, as `confine` takes it. Empty if the user's own parameters leave that open.
  std::optional<std::string> networks;
  /// All users of a host can read it, and mpirun sends it in clear. So it has neither the command nor a variable.
  Words argv;
};

MpirunCommand translate(const Job& job);

/// What the ranks learn of the settings, and of where the chief is.
Environment setting_variables(const Job& job);

/// What a rank's keeper gets from psd_run itself: the Workload, each `variable`, each `default` for a variable, the
/// address for `reports`, and the `networks`.
Fields briefing_of(const Job& job, std::size_t rank);

}  // namespace poseidon::launcher

// A job's whole description: what the user has asked for, and what psd_run has found out about the hosts.
#pragma once

#include <set>
#include <string>

#include "core/settings/config.h"
#include "launcher/job/cluster.h"
#include "launcher/job/login.h"
#include "launcher/job/mpirun_options.h"
#include "launcher/job/rendezvous.h"
#include "launcher/job/workload.h"

namespace poseidon::launcher {

/// What psd_run does when it is told to stop, or the job fails.
struct Recovery {
  int grace_s = 60;
  int max_restarts = 0;
  /// Empty: a restart needs every host.
  std::optional<int> min_workers;
};

/// The workers whose output the launcher's terminal gets.
enum class Shown : std::uint8_t { chief, host, all };

struct JobSpec {
  Cluster cluster;
  Workload workload;
  Config config;
  Login login;
  MpirunOptions options;
  Recovery recovery;
  int restarts = 0;  ///< So far.
  bool replaces_ddp = false;
  Shown shown = Shown::chief;
  /// Where the tasks start separately. An evaluator has none.
  std::optional<Rendezvous> rendezvous;
  bool is_in_slurm = false;
  /// The number on each node, where a step has to ask for them.
  std::map<std::string, int> slurm_gpus;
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
  std::string out;  ///< Where each attempt makes its folder of logs.
  std::string mpirun = "mpirun";
  std::string program_folder;
  std::string hostname = this_host;  ///< Of the launcher's host. mpirun's "seq" knows it by no other name.
  std::string hostfile = "hostfile";
  /// The subnets between the hosts. Empty until the hosts have been asked.
  Words subnets;
  /// The names that the hosts have for their interfaces on those subnets.
  std::set<std::string> interfaces;
  Endpoint master{"127.0.0.1", 5555};
  bool has_master_ip = false;  ///< Whether the user has chosen it.
  /// Where the chief may listen for torch.distributed.
  Endpoint torch_store{"127.0.0.1", 29500};
  /// Where psd_run takes the keepers' events.
  Endpoint launcher{"127.0.0.1"};

  [[nodiscard]] bool shows(const Node& node) const {
    return node.role == Role::worker &&
           (node.index == 0 || shown == Shown::all || (shown == Shown::host && node.host == this_host));
  }

  [[nodiscard]] bool is_evaluator() const { return login.by == Login::By::tasks && !rendezvous; }

  /// The command by which any host finds one of Poseidon's programs: in the launcher's own `program_folder` first, for
  /// that is most likely the same version. Without that folder, the PATH is right.
  [[nodiscard]] Words own_program(const Words& argv) const {
    if (program_folder.empty()) return argv;
    const std::string virtualenv = workload.virtualenv.starts_with('/') ? workload.virtualenv + "/bin:" : "";
    Words words{"env", "PATH=" + program_folder + ':' + virtualenv + workload.path};
    if (forwarded.contains("LD_LIBRARY_PATH")) words.push_back("LD_LIBRARY_PATH=" + forwarded.at("LD_LIBRARY_PATH"));
    append(words, argv);
    return words;
  }
};

}  // namespace poseidon::launcher

// A job's whole description: what the user has asked for, and what psd_run has found out about the hosts.
#pragma once

#include <csignal>
#include <set>
#include <string>

#include "core/keeper/status_page.h"
#include "core/settings/config.h"
#include "launcher/job/cluster.h"
#include "launcher/job/login.h"
#include "launcher/job/mpirun_options.h"
#include "launcher/job/rendezvous.h"
#include "launcher/job/workload.h"

namespace poseidon {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LastSaved, step, run, resumes, folder)
}  // namespace poseidon

namespace poseidon::launcher {

/// What psd_run does when it is told to stop, or the job fails.
struct Recovery {
  int grace_s = 60;
  int max_restarts = 0;
  /// Above 0, the job is *elastic*: it trains with whichever hosts are there. Otherwise it needs all that are listed.
  int min_workers = 0;

  [[nodiscard]] bool is_elastic() const { return min_workers > 0; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recovery, grace_s, max_restarts, min_workers)

/// What a job has been through.
struct History {
  int restarts = 0;
  int resizes = 0;
  int workers = 0;  ///< Of the last attempt.
  LastSaved saved;
  bool was_resumable = false;  ///< Whether an attempt has been ready for a resize.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(History, restarts, resizes, workers, saved, was_resumable)

/// The workers whose output the launcher's terminal gets.
enum class Shown : std::uint8_t { chief, host, all };

struct JobSpec {
  Cluster cluster;
  Workload workload;
  Config config;
  Login login;
  MpirunOptions options;
  Recovery recovery;
  History history;
  bool has_other_hosts = false;  ///< Than the attempt that has saved last.
  /// Whether the ranks wait, before their commands do anything, until an earlier attempt has ended.
  bool is_held = false;
  bool replaces_ddp = false;
  Shown shown = Shown::chief;
  /// Where the tasks start separately. An evaluator has none.
  std::optional<Rendezvous> rendezvous;
  bool is_in_slurm = false;
  /// The number on each node, where a step has to ask for them.
  std::map<std::string, int> slurm_gpus;
  bool has_shared_memory = true;  ///< Whether this host has enough for all ranks.
  std::string mpi;                ///< Open MPI's version. Empty until the hosts have been asked.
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

  /// Whether that signal to the launcher makes it leave a job that goes on.
  [[nodiscard]] bool is_handed_over_on(int signal) const {
    return signal == SIGTERM && rendezvous && recovery.is_elastic();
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

/// Keeps the ranks on those hosts, and numbers them anew. If the job needs a server and none is left, one starts on the
/// chief's host. Throws if the settings do not work with these ranks.
void keep_hosts(JobSpec& job, const Words& hosts);

}  // namespace poseidon::launcher

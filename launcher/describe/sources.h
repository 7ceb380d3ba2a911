// Where a job's hosts come from, besides the settings: a scheduler's list, or each task's own description of the job.
#pragma once

#include <optional>
#include <string>

#include "core/settings/config.h"
#include "core/settings/roles.h"
#include "launcher/job/rendezvous.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// Kubeflow's MPIJob names its hostfile there.
constexpr const char* hostfile_variable = "OMPI_MCA_orte_default_hostfile";

Words slurm_hosts(const Environment& environment);

/// Open MPI's format: a host a line, with an optional "slots=N".
Words read_hostfile(const std::string& path);

/// What psd_run's command line says of a job whose tasks start separately.
struct TaskFlags {
  std::string tf_config;  ///< A file.
  std::string ps_hosts;
  std::string worker_hosts;
  std::string job_name;
  std::optional<int> task_index;
  bool takes_any_index = false;
  std::optional<int> workers;
  std::optional<int> tasks;
  std::string meet;

  [[nodiscard]] bool has_lists() const { return !ps_hosts.empty() || !worker_hosts.empty() || !job_name.empty(); }
  [[nodiscard]] bool has_count() const { return tasks || !meet.empty() || takes_any_index || workers; }
  [[nodiscard]] bool any() const { return !tf_config.empty() || has_lists() || has_count() || task_index; }
};

/// From the flags, or else from TF_CONFIG. It is empty for an evaluator, which is no part of the job.
std::optional<Rendezvous> read_rendezvous(const TaskFlags& flags, const Config& config, RoleHint hint,
                                          const Environment& environment);

}  // namespace poseidon::launcher

// Schedulers that hand one launcher its hosts. Each source gives one host a rank.
#pragma once

#include <string>
#include <string_view>

#include "core/settings/config.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// Kubeflow's MPIJob names its hostfile there.
constexpr const char* hostfile_variable = "OMPI_MCA_orte_default_hostfile";

bool is_in_slurm(const Environment& environment);
Words slurm_hosts(const Environment& environment);
/// `counts` is as in "2(x3),1".
Words repeat_by_slurms_counts(const Words& nodes, std::string_view counts);

/// Open MPI's format: a host a line, with an optional "slots=N".
Words read_hostfile(const std::string& path);

}  // namespace poseidon::launcher

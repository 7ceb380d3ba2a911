// That all which a job runs on this host has the same MPI. Each check throws an error that names both sides.
#pragma once

#include <string>

#include "core/settings/config.h"
#include "launcher/job/workload.h"

namespace poseidon::launcher {

/// Holds mpirun against the library that `server`, this install's ps_server, loads. Returns Open MPI's version.
std::string check_mpirun(const Workload& workload, const std::string& server, const Environment& environment);

/// The workers' program may belong to another install of Poseidon, as a virtualenv's Python does.
void check_workers_mpi(const Workload& workload, const std::string& version, const Environment& environment);

}  // namespace poseidon::launcher

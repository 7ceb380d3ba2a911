// The GPUs of a Slurm job.
//
// A step asks for GPUs as the job did, unless it says otherwise. So a step of one node would ask for the GPUs of all,
// and Open MPI's daemon, which is one task, would get one task's GPUs for all ranks of its node. psd_run's logins
// therefore ask for none, and the daemons' step for exactly those that the job has on its nodes.
#pragma once

#include <map>
#include <string>

#include "core/settings/config.h"

namespace poseidon::launcher {

/// The variables in which sbatch and salloc leave the job's options for GPUs. srun would take them as its own.
Environment slurm_gpu_options(Environment environment);

/// The number on each node. It is empty if the job has asked for so many a node, since a step can inherit that.
std::map<std::string, int> slurm_gpus(const Environment& environment);

}  // namespace poseidon::launcher

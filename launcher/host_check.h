#pragma once

#include "launcher/fields.h"

namespace poseidon::launcher {

/// `psd_run @check`: a host's side of the preflight. The request is a Workload, and a `duty` for each of "worker",
/// "server", "master" and "mpirun" that the host has. It prints a HostReport. Then it reads a line of addresses to
/// `reach`, prints those that it could not, and ends with its input.
int check_host(const Fields& request);

}  // namespace poseidon::launcher

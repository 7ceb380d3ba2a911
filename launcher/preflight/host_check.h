#pragma once

#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// `psd_run @check`: a host's side of the preflight. The request is a Workload, and a `duty` for each of "worker",
/// "server", "master" and "mpirun" that the host has. It prints a HostReport, and then answers each line
/// until its input ends: one with an address to `listen` at gets the `port`, and one with addresses to `reach` gets the
/// first that it could not.
int check_host(const Fields& request);

}  // namespace poseidon::launcher

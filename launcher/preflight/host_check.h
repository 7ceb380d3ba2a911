// `psd_run @preflight DUTY...`: a host's side of the preflight.
#pragma once

#include "launcher/os/text.h"

namespace poseidon::launcher {

/// The `duties` are those of "worker", "server", "master" and "mpirun" that the host has. It answers each message until
/// its input ends. One with a `workload` gets a HostReport, one with an address to `listen` at gets the `port`, and one
/// with addresses to `reach` gets the first that is `unreached`, and `why`.
int check_host(const Words& duties);

}  // namespace poseidon::launcher

// The checks of all hosts before mpirun starts.
#pragma once

#include <poseidon/error.h>

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

struct HostProblem {
  std::string host;
  std::string text;
  bool is_silence = false;  ///< The host has not answered at all.
};

/// Some hosts cannot do their part.
struct UnfitHosts : Error {
  explicit UnfitHosts(std::vector<HostProblem> found);
  std::vector<HostProblem> problems;
};

/// Asks all hosts, side by side, whether they can do their part, and reach each other. Throws with each host that
/// cannot, and why. Otherwise it returns the job with one name for each host, the subnets, and who listens where.
JobSpec preflight(JobSpec job, const Environment& environment, const RunLog& log);

/// `psd_run @preflight DUTY...`, which each host runs.
/// The `duties` are those of "worker", "server", "master" and "mpirun" that the host has. It answers each message until
/// its input ends. One with a `workload` gets a HostReport, one with an address to `listen` at gets the `port`, and one
/// with addresses to `reach` gets the first that is `unreached`, and `why`.
int check_host(const Words& duties);

}  // namespace poseidon::launcher

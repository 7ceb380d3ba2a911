// --ship: gives the workers' hosts the launcher's folder.
//
// It takes two logins to a host. The first surveys the folder there. If no host has a conflict, the second delivers the
// changes to each host that needs any. The input of each is a header, a list with one entry a line, and a line that
// ends the list. A delivery's tar archive follows that.
#pragma once

#include <optional>

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"
#include "launcher/ship/source_files.h"

namespace poseidon::launcher {

/// It lasts for all attempts of a job.
class Shipper {
 public:
  /// Throws UnfitHosts, with each host that cannot be given the folder.
  ///
  /// What a job writes must not keep it from restarting. So a restart ships only the files that the first attempt has
  /// listed, and passes over conflicts. The preflight still refuses code that differs.
  void ship(const JobSpec& job, const Environment& environment, const RunLog& log);

 private:
  std::optional<SourceFiles> files_;
};

/// `psd_run @ship`, which each host runs.
int receive_shipment();

}  // namespace poseidon::launcher

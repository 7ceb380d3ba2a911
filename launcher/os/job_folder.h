// The files of a running job that only its user may read. They are how `psd_run --status` finds the job.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/os/json_line.h"

namespace poseidon::launcher {

struct RunningJob {
  std::string master_address;
  std::string folder;     ///< Where it was started.
  std::string token;      ///< The read token.
  std::string path = {};  ///< Of its JobFolder, if it runs on this host.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunningJob, master_address, folder, token)

/// A folder under TMPDIR/poseidon-UID, locked for as long as its psd_run lives.
class JobFolder {
 public:
  JobFolder();
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Returns the file's path.
  [[nodiscard]] std::string write(const std::string& name, std::string_view text) const;
  void publish(const RunningJob& job) const { std::ignore = write("job", to_line(job)); }

 private:
  std::string path_;
  Descriptor lock_;
};

/// A secret that all of this user's programs with this TMPDIR share, and nobody else.
std::string users_own_token();

/// This user's, on this host. It removes what the launchers that were killed have left.
std::vector<RunningJob> running_jobs();

}  // namespace poseidon::launcher

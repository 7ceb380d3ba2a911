// `psd_run --add_host` and `--drop_host`. A request and its answer are files in the job's folder, which only the job's
// owner can open.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>

#include "launcher/members/roster.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Waits until the job has done it, or has a reason not to, and prints which. Returns the exit status.
int request_resize(const RunningJob& job, const Words& added, const Words& dropped);

/// The job's side.
class HostRequests {
 public:
  /// From other names of the members, such as those that --status shows, to their hosts.
  using Aliases = std::multimap<std::string, std::string>;

  HostRequests(const JobFolder& folder, Pool& pool, Roster& roster, const RunLog& log)
      : folder_(folder), pool_(pool), roster_(roster), log_(log) {}

  /// Takes the new ones. The roster must see the pool before the next `answer`.
  void take(const std::function<Aliases()>& aliases);
  /// `obstacle` is why the job is known to be unable to resize, if it is.
  void answer(const std::string& obstacle);

 private:
  struct Request {
    std::string id;
    bool adds = false;
    Words hosts = {};
    std::string names = {};
    bool is_new = true;
  };

  [[nodiscard]] Words hosts_named(const std::string& name, const Aliases& aliases) const;
  Words add(const Words& names, const Aliases& aliases);
  Words drop(const Words& names, const Aliases& aliases);
  /// These two return whether the request is settled.
  bool answer_add(Request& request, const std::string& obstacle);
  bool answer_drop(const Request& request, const std::string& obstacle);
  void reply(const Request& request, int status, const std::string& text) const;

  const JobFolder& folder_;
  Pool& pool_;
  Roster& roster_;
  const RunLog& log_;
  std::list<Request> open_;
  Clock::time_point looked_at_;
};

}  // namespace poseidon::launcher

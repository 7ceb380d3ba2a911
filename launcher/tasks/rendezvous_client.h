#pragma once

#include <optional>

#include "launcher/job/job_spec.h"
#include "launcher/net/tls_connection.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

struct Joined {
  TlsLine line;
  std::vector<Fields> first_lines;
};

/// Calls the leader until it has let this task in. Throws if it refuses, or at the deadline.
Joined join_leader(const Job& job, const MeetingKey& key, const RunLog& log);

/// For a leader that meets by a folder. Throws if the notice there is not an earlier job's, but a running leader's.
void check_no_other_leader(const Job& job, const MeetingKey& key);

}  // namespace poseidon::launcher

// A task other than the leader runs what the leader's logins ask for, as sshd would. A login sends `in` and `eof`, and
// gets `out`, `err` and `exit`.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Takes part in the job, shows its rank's output, and returns the job's status.
int run_task(const Job& job, const MeetingKey& key, const Environment& environment, const RunLog& log);

/// Replaces this process with the command, which runs alone.
[[noreturn]] void become_evaluator(const Job& job);

/// `psd_run @login PORT HOST WORDS...`, on the leader's machine.
int run_login(const Words& arguments);

}  // namespace poseidon::launcher

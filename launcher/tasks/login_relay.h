// A stand-in for ssh and sshd: a task other than the chief runs what the chief's logins ask for. A login sends `in` and
// `eof`, and gets `out`, `err` and `exit`.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Takes part in the job, shows its rank's output, and returns the job's status.
int run_task(const JobSpec& job, const RendezvousToken& token, const Environment& environment, const RunLog& log);

/// Replaces this process with the command, which runs alone.
[[noreturn]] void become_evaluator(const JobSpec& job);

/// `psd_run @login PORT HOST WORDS...`, on the chief's machine.
int run_login(const Words& arguments);

}  // namespace poseidon::launcher

// A task's side of the rendezvous: it calls the chief, and then runs what the chief's logins ask for.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/net/tls_connection.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Calls the chief until it has let this task in. Throws if it refuses, or at the deadline.
TlsConnection join_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log);

/// For a chief that meets by a folder. Throws if the file there is not an earlier job's, but a running chief's.
void check_no_other_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log);

/// Takes part in the job, shows its rank's output, and returns the job's status.
int run_task(const JobSpec& job, const RendezvousToken& token, const Environment& environment, const RunLog& log);

/// Replaces this process with the command, which runs alone.
[[noreturn]] void become_evaluator(const JobSpec& job);

/// `psd_run @login PORT HOST WORDS...`, on the chief's machine.
int run_login(const Words& arguments);

}  // namespace poseidon::launcher

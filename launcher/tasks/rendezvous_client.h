// A task's side of the rendezvous: it calls the chief.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/net/tls_connection.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Calls the chief until it has let this task in. Throws if it refuses, or at the deadline.
TlsConnection join_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log);

/// For a chief that meets by a folder. Throws if the file there is not an earlier job's, but a running chief's.
void check_no_other_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log);

}  // namespace poseidon::launcher

// `psd_run --status`: finds a running job, and asks its master.
#pragma once

#include <string>

namespace poseidon::launcher {

/// Returns the status as "table", "json" or "prometheus". With "token", it is the job's read token.
/// The address and the token may be empty for a job that this user started on this host.
std::string job_status(const std::string& format, const std::string& master_address, const std::string& token);

}  // namespace poseidon::launcher

#pragma once

#include <string>

namespace poseidon::launcher {

/// `psd_run --status`: what the master of a running job says, as "table", "json" or "prometheus". With "token", it is
/// the job's read token.
/// The address and the token may be empty for a job that this user started on this host.
std::string job_status(const std::string& format, const std::string& master_address, const std::string& token);

}  // namespace poseidon::launcher

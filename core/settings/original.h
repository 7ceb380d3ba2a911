// What programs and files that were written for the original Poseidon count on, beyond the schema's keys.
// Of those keys, `distributed`, `master_address`, `client_id` and `num_*_threads` have their names for its sake.
#pragma once

#include <string>
#include <vector>

namespace poseidon::original {

/// The default for `username` in a JSON file.
constexpr const char* json_username = "ubuntu";

/// What psd_run appends to a quoted command: for a worker, and for a command that runs alone.
inline std::vector<std::string> workers_flags(const std::string& master_address, int worker) {
  return {"--distributed=True", "--master_address=" + master_address, "--client_id=" + std::to_string(worker)};
}
constexpr const char* lone_flag = "--distributed=False";

}  // namespace poseidon::original

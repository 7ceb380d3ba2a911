// Decides which ranks work, and which serve.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/settings/config.h"

namespace poseidon {

/// What the program on a rank asks for, where the settings do not say which ranks serve.
enum class RoleHint : std::uint8_t {
  to_work,    ///< A user's program.
  to_serve,   ///< ps_server, which can do nothing else.
  half_serve  ///< psd_worker.
};

/// Decides which ranks serve, given each rank's host name and hint. With no hints, all would work. Throws Error, with
/// both sides, where the settings do not fit the ranks that were started. At least one rank works.
std::vector<Role> assign_roles(const Config& config, const std::vector<std::string>& hosts,
                               const std::vector<RoleHint>& hints = {});

}  // namespace poseidon

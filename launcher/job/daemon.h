// How Open MPI's daemons are started. All that mpirun sends them is in clear, so the job's token must come another way:
// over the login's standard input. The keepers then inherit it from their daemon.
#pragma once

#include "launcher/os/json_line.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// What psd_run tells `@agent`, in `agent_variable`.
struct AgentSpec {
  std::size_t login_words = 0;
  Words daemon;  ///< The command that starts `psd_run @daemon` on a host.
  /// Then mpirun does not learn how the login ends, so the agent prints the host of a `failed_login` for psd_run.
  bool is_detached = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AgentSpec, login_words, daemon, is_detached)
constexpr const char* agent_variable = "_POSEIDON_AGENT";

/// `psd_run @agent LOGIN... HOST LINE...`, which mpirun runs in the place of ssh. It becomes the login, and has the
/// host run `@daemon`. The login's input is mpirun's `line`, and the `variables` with the token and the networks.
[[noreturn]] void become_agent(const Words& arguments);

/// `psd_run @daemon`. It reads that input, and becomes a shell that runs the line.
[[noreturn]] void become_daemon();

}  // namespace poseidon::launcher

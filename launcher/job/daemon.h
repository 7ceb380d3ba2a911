// How Open MPI's daemons are started. All that mpirun sends them is in clear, so the job's token must come another way:
// over the login's standard input. The keepers then inherit it from their daemon.
#pragma once

#include "launcher/os/text.h"

namespace poseidon::launcher {

/// In it, psd_run gives `@agent` the count of `login_words`, and each word of the `daemon`'s command. If the login
/// `is_detached`, mpirun does not learn how it ends, so the agent prints the host of a `failed_login` for psd_run.
constexpr const char* agent_variable = "_POSEIDON_AGENT";

/// `psd_run @agent LOGIN... HOST LINE...`, which mpirun runs in the place of ssh. It becomes the login, with the token
/// as its input, and has the host run `@daemon`.
[[noreturn]] void become_agent(const Words& arguments);

/// `psd_run @daemon line=LINE [networks=NETWORKS]`. It reads the token, and becomes a shell that runs mpirun's line.
[[noreturn]] void become_daemon(const Words& arguments);

}  // namespace poseidon::launcher

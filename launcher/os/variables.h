// Which of the launcher's variables reach the ranks, and which hold a secret. No rule can know all secrets, so psd_run
// encrypts every variable that it sends.
#pragma once

#include <string_view>

#include "core/settings/config.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// By its name, or since it holds a URL with a password or a key. A switch, as in DISABLE_TOKEN=1, is none, and
/// nor is a file's path.
bool is_credential(std::string_view name, std::string_view value);

/// Those that say where programs are, and which of a machine's devices to use. A scheduler sets them for each host.
Environment machine_variables(const Environment& environment);
/// Those that say how the usual libraries behave.
Environment library_variables(const Environment& environment);
/// Those that are `named`, as NAME, NAME=VALUE or a pattern. A pattern takes a credential only if it reads like the
/// name of one, as "*_TOKEN" does.
Environment named_variables(const Environment& environment, const Words& named);

/// Those that the patterns among `named` match, credentials too.
Environment matched_variables(const Environment& environment, const Words& named);

/// Moves the credentials out of `variables`.
Environment take_credentials(Environment& variables);

/// psd_run has read these, and gives the ranks the result.
Environment without_settings(Environment environment);

/// Empty if it is not set.
std::string value_of(const Environment& environment, const std::string& name);

/// If the environment has `networks_variable`, the programs that start with it will listen only on those networks.
void preload_bind_library(Environment& environment);

}  // namespace poseidon::launcher

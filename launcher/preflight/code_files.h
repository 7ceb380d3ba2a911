// The files that decide what the workers' command does, so that the hosts can compare them.
#pragma once

#include <map>
#include <string>

#include "core/settings/config.h"
#include "launcher/job/workload.h"

namespace poseidon::launcher {

struct CodeFiles {
  /// Each file's SHA-256, by a name that is the same on every host.
  std::map<std::string, std::string> digests;
  /// The name of the first script that the command names, if this host has it.
  std::string script;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CodeFiles, digests, script)

/// The scripts and the files of settings that the command names, those that its shell scripts name, and the modules
/// that its Python imports from the script's folder, from PYTHONPATH, or from the package after `-m`. It runs none of
/// them.
CodeFiles find_code_files(const Workload& workload, const Environment& environment);

}  // namespace poseidon::launcher

// The files that decide what the workers' command does, so that the hosts can compare them.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/settings/config.h"
#include "launcher/job/workload.h"
#include "launcher/os/text.h"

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

/// The modules that Python source may import, as in "a.b" and "..c". `from a import b` gives "a" and "a.b", since b may
/// be a module. It only reads statements, so it finds no module whose name is computed.
Words imports_of(std::string_view source);

}  // namespace poseidon::launcher

// What the ranks run, and where. It is the same on every host.
#pragma once

#include <string>

#include "core/settings/roles.h"
#include "launcher/job/cluster.h"
#include "launcher/os/json_line.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// In it, a task that started separately gives Poseidon's programs its own Workload, and what ssh would tell them.
constexpr const char* task_variable = "_POSEIDON_TASK";

struct Workload {
  /// The workers' program and its arguments. With `quoted`, it is one line for the shell instead.
  Words command;
  bool quoted = false;
  std::string folder;
  std::string logs;
  std::string path;        ///< The launcher's PATH.
  std::string virtualenv;  ///< It may start with "~/", for the home on each host.

  [[nodiscard]] Fields fields() const;
  /// The task's own, if there is one.
  static Workload from(const Fields& launchers);

  /// As the program would say under bare mpirun.
  [[nodiscard]] Wish wish() const;
  [[nodiscard]] std::string virtualenv_here() const;
  /// The PATH of the workers' command on this host.
  [[nodiscard]] std::string path_here() const;
  [[nodiscard]] Words argv_of(const Node& node, const std::string& master_address) const;
};

/// What to put before the name of one of Poseidon's programs, so that any host finds it: in the launcher's own
/// `program_folder` first, for that is most likely the same version. Without that, the PATH is right.
Words program_lookup(const std::string& program_folder, const Workload& workload, const Environment& forwarded);

/// Empty unless this process runs under a task that started separately.
Fields own_task();

/// What runs a line for the shell, with the flags after it.
Words shell_argv(const std::string& line, const Words& flags);

/// A path that starts with "~/" goes under `home`.
std::string expand_home(const std::string& path, const char* home);

}  // namespace poseidon::launcher

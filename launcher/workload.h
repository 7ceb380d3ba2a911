// What the ranks run, and where. It is the same on every host.
#pragma once

#include <string>

#include "launcher/cluster.h"
#include "launcher/fields.h"
#include "launcher/text.h"

namespace poseidon::launcher {

struct Workload {
  /// The workers' program and its arguments. With `quoted`, it is one line for the shell instead.
  Words command;
  bool quoted = false;
  std::string folder;
  std::string logs;
  std::string path;        ///< The launcher's PATH.
  std::string virtualenv;  ///< It may start with "~/", for the home on each host.

  [[nodiscard]] Fields fields() const;
  static Workload from(const Fields& fields);

  [[nodiscard]] std::string virtualenv_here() const;
  /// The PATH of the workers' command on this host.
  [[nodiscard]] std::string path_here() const;
  [[nodiscard]] Words argv_of(const Node& node, const std::string& master_address) const;
};

/// What to put before the name of one of Poseidon's programs, so that any host finds it: in the launcher's own
/// `program_folder` first, for that is most likely the same version.
Words program_lookup(const std::string& program_folder, const Workload& workload, const Environment& forwarded);

/// A path that starts with "~/" goes under `home`.
std::string expand_home(const std::string& path, const char* home);

}  // namespace poseidon::launcher

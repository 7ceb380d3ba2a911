#include "launcher/job/workload.h"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>

#include "core/settings/original.h"
#include "launcher/os/process.h"

namespace poseidon::launcher {

Json own_task() {
  const char* const line = std::getenv(task_variable);
  return from_line(line != nullptr ? line : "");
}

std::string Workload::program() const {
  const std::string_view first = trim(command.front());
  return std::string(quoted ? first.substr(0, first.find_first_of(" \t\n")) : first);
}

RoleHint Workload::role_hint() const {
  return std::filesystem::path(program()).filename() == "psd_worker" ? RoleHint::half_serve : RoleHint::to_work;
}

std::string Workload::path_here() const {
  return fmt::format("{}{}:{}", virtualenv.empty() ? "" : expand_home(virtualenv) + "/bin:", path, own_folder());
}

std::optional<std::string> Workload::find_mpirun() const {
  if (auto own = find_program(wheels_mpirun, own_folder())) return own;
  return find_program("mpirun", path);
}

Words Workload::argv_of(const Node& node, const std::string& master_address) const {
  if (node.role == Role::server) return {own_folder() + "/ps_server"};
  if (!quoted) return command;
  return shell_argv(command.front(), original::workers_flags(master_address, node.index));
}

Words shell_argv(const std::string& line, const Words& flags) {
  // Under sshd, bash would read .bashrc, which may put another Python ahead of the virtualenv's.
  return {"bash", "--norc", "-c", "--", fmt::format("{} {}", trim(line), shell_line(flags))};
}

std::string expand_home(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

}  // namespace poseidon::launcher

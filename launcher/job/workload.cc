#include "launcher/job/workload.h"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>

#include "launcher/os/process.h"

namespace poseidon::launcher {

Fields Workload::fields() const {
  Fields fields{{"folder", folder}, {"logs", logs}, {"path", path}};
  if (!virtualenv.empty()) fields.add("virtualenv", virtualenv);
  return fields.add_each(quoted ? "shell" : "arg", command);
}

Fields own_task() {
  const char* const line = std::getenv(task_variable);
  return line != nullptr ? Fields::from_line(line) : Fields();
}

Workload Workload::from(const Fields& launchers) {
  const Fields fields = own_task().empty() ? launchers : own_task();
  const bool quoted = fields.has("shell");
  return {fields.all(quoted ? "shell" : "arg"),
          quoted,
          fields.text("folder"),
          fields.text("logs"),
          fields.text("path"),
          fields.text("virtualenv")};
}

Wish Workload::wish() const {
  const std::string_view first = trim(command.front());
  const std::filesystem::path program = quoted ? first.substr(0, first.find_first_of(" \t\n")) : first;
  return program.filename() == "psd_worker" ? Wish::half_serve : Wish::to_work;
}

std::string Workload::virtualenv_here() const { return expand_home(virtualenv, std::getenv("HOME")); }

std::string Workload::path_here() const {
  return fmt::format("{}{}:{}", virtualenv.empty() ? "" : virtualenv_here() + "/bin:", path, own_folder());
}

Words Workload::argv_of(const Node& node, const std::string& master_address) const {
  if (node.role == Role::server) return {own_folder() + "/ps_server"};
  if (!quoted) return command;
  const Words flags{"--distributed=True", "--master_address=" + master_address,
                    fmt::format("--client_id={}", node.index)};
  return shell_argv(command.front(), flags);
}

Words shell_argv(const std::string& line, const Words& flags) {
  // Under sshd, bash would read .bashrc, which may put another Python ahead of the virtualenv's.
  return {"bash", "--norc", "-c", "--", fmt::format("{} {}", trim(line), shell_line(flags))};
}

Words program_lookup(const std::string& program_folder, const Workload& workload, const Environment& forwarded) {
  if (program_folder.empty()) return {};
  const std::string virtualenv = workload.virtualenv.starts_with('/') ? workload.virtualenv + "/bin:" : "";
  Words words{"env", fmt::format("PATH={}:{}{}", program_folder, virtualenv, workload.path)};
  if (const auto libraries = forwarded.find("LD_LIBRARY_PATH"); libraries != forwarded.end()) {
    words.push_back(libraries->first + '=' + libraries->second);
  }
  return words;
}

std::string expand_home(const std::string& path, const char* home) {
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

}  // namespace poseidon::launcher

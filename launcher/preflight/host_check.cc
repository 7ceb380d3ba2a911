#include "launcher/preflight/host_check.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <system_error>

#include "launcher/job/workload.h"
#include "launcher/os/logs.h"
#include "launcher/os/process.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/cpu_level.h"
#include "launcher/preflight/host_report.h"

namespace poseidon::launcher {
namespace {

std::string sibling(const std::string& program) {
  const std::optional<std::string> path = find_program(program, own_folder());
  if (!path)
    throw Error(
        fmt::format("{} is not beside psd_run in {}; install Poseidon again", program, shell_quote(own_folder())));
  return *path;
}

std::string check_mpi(const Workload& workload, const Environment& environment) {
  const std::optional<std::string> mpirun = find_program("mpirun", workload.path);
  if (!mpirun) throw Error("mpirun is not on the launcher's PATH; install Open MPI (Debian and Ubuntu: openmpi-bin)");
  std::string version = open_mpi_version(output_of({*mpirun, "--version"}, environment));
  const std::string server = output_of({sibling("ps_server"), "--version"}, environment);
  if (version.empty() || version != open_mpi_version(server)) {
    throw Error(fmt::format("{} is {}, but this is {}; put the mpirun of that MPI first on the PATH",
                            shell_quote(*mpirun), version.empty() ? "not Open MPI's" : "of Open MPI " + version,
                            server));
  }
  return version;
}

void check_virtualenv(const Workload& workload) {
  const std::string folder = workload.virtualenv_here();
  if (folder.empty() || find_program("python", folder + "/bin")) return;
  throw Error(fmt::format("the virtualenv {} is missing, or has no bin/python; make it, or correct 'virtualenv'",
                          shell_quote(folder)));
}

void check_program(const Workload& workload, Environment environment) {
  const std::string path = environment["PATH"] = workload.path_here();
  const auto refuse = [&](const std::string& program) {
    const bool is_path = program.find('/') != std::string::npos;
    throw Error(fmt::format("the program {} is {}", shell_quote(program),
                            is_path ? "missing, or may not be run" : "not on the PATH, " + path));
  };
  const std::string program = workload.quoted ? "bash" : workload.command.front();
  if (!find_program(program, path)) refuse(program);
  if (!workload.quoted) return;

  // Only the shell can tell what a line means that starts with more than a plain word.
  const std::string_view line = trim(workload.command.front());
  const std::string first(line.substr(0, line.find_first_of(" \t\n")));
  if (!is_plain(first) || first.find('=') != std::string::npos || find_program(first, path)) return;
  if (output_of({"bash", "--norc", "-c", R"(type -t -- "$0" || :)", first}, environment).empty()) refuse(first);
}

HostReport examine(const Fields& request) {
  const Workload workload = Workload::from(request);
  const Environment environment = process_environment();
  const Words duties = request.all("duty");
  const auto has = [&](std::string_view duty) { return std::ranges::find(duties, duty) != duties.end(); };

  HostReport report;
  report.hostname = own_hostname();
  report.version = POSEIDON_VERSION;
  report.addresses = own_addresses();
  report.cpu_level = own_cpu_level(environment);
  if (const Words ends = split(value_of(environment, "SSH_CONNECTION"), ' '); ends.size() == 4) {
    report.launcher_ip = ends[0];
    report.login_ip = ends[2];
  }
  if (const Fields task = own_task(); !task.empty()) {
    report.launcher_ip = task.text("launcher_ip");
    report.login_ip = task.text("login_ip");
  }
  const auto passes = [&](const std::function<void()>& check) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      report.problems.emplace_back(error.what());
      return false;
    }
  };
  const auto enter_folder = [&] {
    const std::string what = "cannot enter the launcher's folder " + shell_quote(workload.folder);
    if (chdir(workload.folder.c_str()) != 0) throw_errno(what);
  };
  if (has("worker") && passes(enter_folder) && passes([&] { check_virtualenv(workload); })) {
    passes([&] { check_program(workload, environment); });
  }
  if (has("mpirun") || has("worker")) {
    Environment workers = environment;
    workers["PATH"] = workload.path_here();
    if (request.has("python_path")) workers["PYTHONPATH"] = request.text("python_path");
    report.code = find_code_files(workload, workers);
    report.variables = library_variables(environment);
    take_credentials(report.variables);
  }
  if (has("mpirun") || has("worker") || has("server")) passes([&] { report.mpi = check_mpi(workload, environment); });
  if (has("master")) passes([] { sibling("ps_master"); });
  passes([&] { check_log_folder(workload.logs); });
  return report;
}

}  // namespace

int check_host(const Fields& request) {
  HostReport report = examine(request);
  report.free_port = free_port();
  write_all(STDOUT_FILENO, report.fields().line());

  constexpr double patience_s = 30;  // For a launcher that was lost without a word.
  Reader input{Descriptor(STDIN_FILENO)};
  std::optional<Listener> listener;
  while (!input.ended() && wait_readable(input.descriptor(), patience_s)) {
    const Words lines = input.take_lines();
    if (lines.empty()) continue;
    const Fields asked = Fields::from_line(lines.front());
    Fields reply{{"tried", "all"}};
    if (asked.has("listen")) reply.add("port", std::to_string(listener.emplace(asked.text("listen")).port()));
    for (const std::string& target : asked.all("reach")) {
      const Endpoint endpoint = Endpoint::parse(target);
      if (connect_to(endpoint.host, endpoint.port)) continue;
      reply.add("why", std::generic_category().message(errno)).add("unreached", target);
      break;
    }
    write_all(STDOUT_FILENO, reply.line());
  }
  return EXIT_SUCCESS;
}

}  // namespace poseidon::launcher

// A host's side of the preflight.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <system_error>

#include "launcher/job/cluster.h"
#include "launcher/job/workload.h"
#include "launcher/os/logs.h"
#include "launcher/os/process.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/host_report.h"
#include "launcher/preflight/mpi_check.h"
#include "launcher/preflight/preflight.h"

namespace poseidon::launcher {
namespace {

std::string sibling(const std::string& program) {
  const std::optional<std::string> path = find_program(program, own_folder());
  if (!path)
    throw Error(
        fmt::format("{} is not beside psd_run in {}; install Poseidon again", program, shell_quote(own_folder())));
  return *path;
}

void check_virtualenv(const Workload& workload) {
  const std::string folder = expand_home(workload.virtualenv);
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

std::string_view own_cpu_level(const Environment& environment) {
  if (const auto* set = std::ranges::find(cpu_levels, value_of(environment, cpu_level_variable));
      set != cpu_levels.end())
    return *set;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("fma")) return "default";
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    return "avx512";
  if (__builtin_cpu_supports("avx2")) return "avx2";
#endif
  return "default";
}

HostReport examine(const Words& duties, const Json& request) {
  const Workload workload = own_task().value("workload", request.at("workload"));
  const Environment environment = process_environment();
  const auto has = [&](std::string_view duty) { return std::ranges::find(duties, duty) != duties.end(); };

  HostReport report;
  report.hostname = own_hostname();
  report.version = POSEIDON_VERSION;
  report.addresses = own_addresses();
  report.free_port = free_port();
  report.cpu_level = std::ranges::find(cpu_levels, own_cpu_level(environment)) - cpu_levels.begin();
  if (const Words ends = split(value_of(environment, "SSH_CONNECTION"), ' '); ends.size() == 4) {
    report.launcher_ip = ends[0];
    report.login_ip = ends[2];
  }
  report.launcher_ip = own_task().value("launcher_ip", report.launcher_ip);
  report.login_ip = own_task().value("login_ip", report.login_ip);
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
    if (chdir(workload.folder.c_str()) == 0) return;
    if (errno == ENOENT) throw Error(what + ", which is missing; copy it there, or pass --ship");
    throw_errno(what);
  };
  if (has("worker") && passes(enter_folder) && passes([&] { check_virtualenv(workload); })) {
    passes([&] { check_program(workload, environment); });
  }
  if (has("mpirun") || has("worker")) {
    Environment workers = environment;
    workers["PATH"] = workload.path_here();
    if (request.contains("python_path")) workers["PYTHONPATH"] = request.at("python_path");
    report.code = find_code_files(workload, workers);
    report.variables = library_variables(environment);
    take_credentials(report.variables);
  }
  if (has("mpirun") || has("worker") || has("server"))
    passes([&] { report.mpi = check_mpirun(workload, sibling("ps_server"), environment); });
  if (has("worker") && !report.mpi.empty()) passes([&] { check_workers_mpi(workload, report.mpi, environment); });
  if (has("master")) passes([] { sibling("ps_master"); });
  passes([&] { check_log_folder(workload.logs); });
  return report;
}

Json try_to_reach(const std::vector<Endpoint>& targets) {
  for (const Endpoint& target : targets) {
    if (connect_to(target.host, target.port)) continue;
    return {{"why", std::generic_category().message(errno)}, {"unreached", target.address()}};
  }
  return {{"reached", "all"}};
}

}  // namespace

int check_host(const Words& duties) {
  constexpr double patience_s = 30;  // For a launcher that was lost without a word.
  Reader input{Descriptor(STDIN_FILENO)};
  std::optional<Listener> listener;
  for (Json request; !(request = await_message(input, patience_s)).empty();) {
    Json reply;
    if (request.contains("workload")) reply = examine(duties, request);
    if (request.contains("listen")) reply["port"] = listener.emplace(request.at("listen").get<std::string>()).port();
    if (request.contains("reach")) reply = try_to_reach(request.at("reach"));
    write_all(STDOUT_FILENO, to_line(reply));
  }
  return EXIT_SUCCESS;
}

}  // namespace poseidon::launcher

// psd_run: turns a cluster description into a hostfile and an mpirun command, runs it, and reports how it ended.
#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <unistd.h>

#include "launcher/describe/command_line.h"
#include "launcher/job/daemon.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/master/http.h"
#include "launcher/members/host_pool.h"
#include "launcher/members/requests.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/preflight.h"
#include "launcher/rank/hold.h"
#include "launcher/rank/rank.h"
#include "launcher/rank/rank_spec.h"
#include "launcher/ship/ship.h"
#include "launcher/supervise/attempts.h"
#include "launcher/supervise/starter.h"
#include "launcher/supervise/take_part.h"
#include "launcher/tasks/rendezvous_client.h"

namespace poseidon::launcher {
namespace {

std::string dry_run(const JobSpec& job) {
  if (job.is_evaluator()) return "# An evaluator runs its command alone.\n";
  const MpirunCommand command = mpirun_command(job);
  std::string text = fmt::format("# {}\n{}\n# command\n", job.hostfile, command.hostfile);
  for (const auto& [name, value] : setting_variables(job)) text += fmt::format("{}={} \\\n", name, shell_quote(value));
  const Workload& workload = job.workload;
  const std::string work = workload.quoted ? workload.command.front() : shell_line(workload.command);
  return fmt::format("{}{}\n\n# workers\n{}\n", text, shell_line(command.argv), work);
}

int run_on_hosts(const JobSpec& job, const Environment& environment, const RunLog& log) {
  HostPool pool(job, environment_to_launch(job, environment));
  return run_attempts(job, environment, pool, log).status;
}

int launch(const JobSpec& job, const Environment& environment) {
  if (job.is_evaluator()) become_evaluator(job);
  catch_stop_signals();
  adopt_orphans();
  const RunLog log;
  Words withheld;
  for (const auto& variable : job.withheld) withheld.push_back(variable.first);
  if (!withheld.empty() && job.login.by != Login::By::tasks && job.cluster.rank_hosts() != Words{this_host}) {
    log.say("credentials stay on this host, unless -x names them: " + some_of(withheld));
  }
  const int status = job.rendezvous ? take_part(job, environment, log) : run_on_hosts(job, environment, log);
  // A shell leaves a loop only if its program has died of the signal.
  if (const int signal = stop_signal(); signal != 0 && status != EXIT_SUCCESS) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  }
  return status;
}

/// Every account on a host can read a process's arguments.
void hide_credentials(std::span<char*> arguments) {
  for (char* const argument : arguments) {
    const std::string_view text = argument;
    if (text == "--") return;
    const std::size_t equals = text.find('=');
    if (equals == std::string_view::npos) continue;
    const std::string_view name = text.substr(0, equals).substr(text.starts_with("-x") ? 2 : 0);
    if (is_credential(name, text.substr(equals + 1))) std::fill(argument + equals + 1, argument + text.size(), '*');
  }
}

int run(const Words& arguments) {
  // psd_run starts itself for these parts of a job.
  const std::string part = arguments.empty() ? "" : arguments.front();
  const Words rest(arguments.begin() + (arguments.empty() ? 0 : 1), arguments.end());
  if (part == "@rank") return run_rank(rest);
  if (part == "@preflight") return check_host(rest);
  if (part == "@ship") return receive_shipment();
  if (part == "@login") return run_login(rest);
  if (part == "@agent") become_agent(rest);
  if (part == "@hold") become_held_command(rest);
  if (part == "@daemon") become_daemon();

  // HTCondor sets none, and Open MPI 5 does not start without.
  const passwd* const account = std::getenv("HOME") == nullptr ? getpwuid(geteuid()) : nullptr;
  setenv("HOME", account != nullptr ? account->pw_dir : "/", 0);
  const Environment environment = process_environment();
  const CommandLine line = parse_command_line(arguments);
  std::string answer = line.answer;
  if (answer.empty() && !(line.added_hosts.empty() && line.dropped_hosts.empty())) {
    const std::string master_address = load_config(line.settings, environment).master_address;
    return request_resize(find_job(master_address, value_of(environment, token_variable)), line.added_hosts,
                          line.dropped_hosts);
  }
  if (answer.empty() && !line.status_format.empty()) {
    answer = job_status(line.status_format, load_config(line.settings, environment).master_address,
                        value_of(environment, token_variable));
  } else if (answer.empty()) {
    const JobSpec job = describe_job(line, environment);
    if (!line.dry_run) return launch(job, environment);
    answer = dry_run(job);
  }
  if (!write_all(STDOUT_FILENO, answer)) throw_errno("cannot print");
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace poseidon::launcher

int main(int argc, char** argv) {
  // If a standard stream is closed, one of our own files must not get its number.
  int filler = 0;
  while ((filler = open("/dev/null", O_RDWR)) >= 0 && filler <= STDERR_FILENO) {
  }
  close(filler);
  try {
    const poseidon::launcher::Words arguments(argv + 1, argv + argc);
    poseidon::launcher::hide_credentials({argv + 1, argv + argc});
    return poseidon::launcher::run(arguments);
  } catch (const std::exception& error) {
    fmt::print(stderr, "psd_run: error: {}\n", error.what());
    return poseidon::launcher::not_started;
  }
}

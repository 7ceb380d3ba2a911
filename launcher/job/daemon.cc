#include "launcher/job/daemon.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "launcher/job/confinement.h"
#include "launcher/job/workload.h"
#include "launcher/os/json_line.h"
#include "launcher/os/process.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

[[noreturn]] void become(const Words& argv, const Descriptor& input) {
  dup2(input.get(), STDIN_FILENO);
  execvp(argv.front().c_str(), c_strings(argv).data());
  throw_errno("cannot start " + shell_quote(argv.front()));
}

}  // namespace

void become_agent(const Words& arguments) {
  const Environment environment = process_environment();
  const Fields order = Fields::from_line(value_of(environment, agent_variable));
  const std::int64_t host_at = 1 + order.number("login_words");
  if (order.empty() || host_at + 1 >= std::ssize(arguments)) throw Error("only psd_run's mpirun can start @agent");
  Words argv(arguments.begin() + 1, arguments.begin() + host_at + 1);
  if (std::filesystem::path(argv.front()).filename() == "ssh") argv.insert(argv.begin() + 1, "-x");  // As mpirun would.
  Words daemon = order.all("daemon");
  append(daemon, Fields{{"line", join(std::span(arguments).subspan(host_at + 1), " ")}}.words());
  argv.push_back("exec " + shell_line(daemon));
  if (order.has("is_detached")) {
    const std::string news = Fields{{"failed_login", arguments[host_at]}}.line();
    argv.insert(argv.begin(), {"/bin/sh", "-c", R"("$@" || printf %s "$0" >&2)", news});
  }

  const Pipe input = make_pipe();
  write_all(input.write_end.get(), value_of(environment, token_variable) + '\n');
  become(argv, input.read_end);
}

void become_daemon(const Words& arguments) {
  const Fields order = Fields::from_words(arguments);
  Environment environment = process_environment();
  if (!std::getline(std::cin, environment[token_variable])) throw Error("the login did not pass on its standard input");
  if (order.has("networks")) confine(environment, order.text("networks"));
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  // mpirun writes the line for the login shell's family. That shell has read its files of settings already.
  const std::string shell = value_of(environment, "SHELL");
  Words argv = shell.ends_with("csh") && own_task().empty() ? Words{shell, "-f", "-c"} : Words{"/bin/sh", "-c"};
  argv.push_back(order.text("line"));
  become(argv, Descriptor(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null"));
}

}  // namespace poseidon::launcher

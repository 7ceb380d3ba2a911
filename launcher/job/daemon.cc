#include "launcher/job/daemon.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "launcher/job/workload.h"
#include "launcher/os/process.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preload/bind.h"

namespace poseidon::launcher {

void become_agent(const Words& arguments) {
  const Environment environment = process_environment();
  if (!environment.contains(agent_variable)) throw Error("only psd_run's mpirun can start @agent");
  const AgentSpec spec = from_line(environment.at(agent_variable));
  const std::string& host = arguments.at(spec.login_words);
  Words argv(arguments.data(), &host + 1);
  if (std::filesystem::path(argv.front()).filename() == "ssh") argv.insert(argv.begin() + 1, "-x");  // As mpirun would.
  argv.push_back("exec " + shell_line(spec.daemon));
  if (spec.is_detached) {
    argv.insert(argv.begin(), {"/bin/sh", "-c", R"("$@" || printf %s "$0" >&2)", to_line({{"failed_login", host}})});
  }

  Environment variables{{token_variable, value_of(environment, token_variable)}};
  if (environment.contains(networks_variable)) variables.insert(*environment.find(networks_variable));
  const std::string line = join(std::span(arguments).subspan(spec.login_words + 1), " ");
  const Descriptor input(memfd_create("poseidon-login", MFD_CLOEXEC), "cannot make the login's input");
  write_all(input.get(), to_line({{"line", line}, {"variables", variables}}));
  lseek(input.get(), 0, SEEK_SET);
  dup2(input.get(), STDIN_FILENO);
  exec_program(argv, environment);
}

void become_daemon() {
  std::string input;
  if (!std::getline(std::cin, input)) throw Error("the login did not pass on its standard input");
  const Json request = from_line(input);
  Environment environment = request.at("variables");
  environment.merge(process_environment());
  preload_bind_library(environment);
  // mpirun writes the line for the login shell's family. That shell has read its files of settings already.
  const std::string shell = value_of(environment, "SHELL");
  Words argv = shell.ends_with("csh") && own_task().empty() ? Words{shell, "-f", "-c"} : Words{"/bin/sh", "-c"};
  argv.push_back(request.at("line"));
  dup2(Descriptor(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null").get(), STDIN_FILENO);
  exec_program(argv, environment);
}

}  // namespace poseidon::launcher

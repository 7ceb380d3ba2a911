#include "launcher/rank/hold.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "launcher/os/process.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

constexpr const char* hold_variable = "_POSEIDON_HOLD";

/// Whether it is a Python in which pip has installed Poseidon's start-up file.
bool holds_itself(const Workload& workload, const std::string& search_path) {
  namespace fs = std::filesystem;
  const std::optional<std::string> program = find_program(workload.program(), search_path);
  if (workload.quoted || !program || !fs::path(*program).filename().string().starts_with("python")) return false;
  std::error_code ignored;
  for (const auto& python : fs::directory_iterator(fs::path(*program).parent_path().parent_path() / "lib", ignored)) {
    if (fs::exists(python.path() / "site-packages/poseidon_hold.py", ignored)) return true;
  }
  return false;
}

}  // namespace

void Hold::apply(const Workload& workload, Words& argv, Environment& environment) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("cannot hold the command");
  ours_ = Descriptor(ends[0]);
  theirs_ = Descriptor(ends[1]);
  fcntl(theirs_.get(), F_SETFD, 0);
  environment[hold_variable] = std::to_string(theirs_.get());
  if (argv != workload.command || !holds_itself(workload, environment.at("PATH")))
    argv.insert(argv.begin(), {own_folder() + "/psd_run", "@hold", "--"});
}

bool Hold::take_readiness() { return wait_readable(descriptor(), 0) && !std::exchange(is_ready_, true); }

void Hold::release() {
  write_all(ours_.get(), "!");
  is_ready_ = true;
  theirs_ = {};
}

void become_held_command(const Words& arguments) {
  Environment environment = process_environment();
  const int socket = to_number<int>(value_of(environment, hold_variable)).value_or(-1);
  environment.erase(hold_variable);
  char word = 0;
  if (arguments.size() < 2 || !write_all(socket, "?") || read(socket, &word, 1) != 1)
    throw Error("only a keeper can start @hold");
  close(socket);
  exec_program(Words(arguments.begin() + 1, arguments.end()), environment);
}

}  // namespace poseidon::launcher

#include "launcher/os/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poseidon/error.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <mutex>
#include <set>
#include <thread>

#include "core/base/clock.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// The headers of old systems lack SYS_pidfd_open.
constexpr long pidfd_open_call = 434;

/// Children that came with the process, as the `tee` does in `psd_run ... > >(tee file)`.
std::set<pid_t> inherited_children;

/// Those that a Child waits for. The mutex is held from before the fork, since any thread may start one.
std::mutex handled_mutex;
std::multiset<pid_t> handled_children;

/// Those still running of the children that this process started, or adopted from them. The others are reaped.
std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const auto pid = static_cast<pid_t>(to_integer(entry.path().filename().string()).value_or(0));
    if (pid == 0 || inherited_children.contains(pid)) continue;
    if (waitpid(pid, nullptr, WNOHANG) == 0 && getsid(pid) != getsid(0)) children.push_back(pid);
  }
  return children;
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot make a pipe");
    read_end = Descriptor(ends[0]);
    write_end = Descriptor(ends[1]);
  }
  Descriptor read_end;
  Descriptor write_end;
};

/// As exec takes them.
std::vector<char*> c_strings(const Words& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

Words assignments_of(const Environment& environment) {
  Words assignments;
  for (const auto& [name, value] : environment) assignments.push_back(name + '=' + value);
  return assignments;
}

}  // namespace

void exec_program(const Words& argv, const Environment& environment) {
  if (environment.contains("PATH")) setenv("PATH", environment.at("PATH").c_str(), 1);  // For the look-up.
  execvpe(argv.front().c_str(), c_strings(argv).data(), c_strings(assignments_of(environment)).data());
  throw_errno("cannot start " + shell_quote(argv.front()));
}

std::string signal_name(int signal) {
  // In the order of their numbers. glibc has names for them only from 2.32 on.
  static const Words names = split(
      "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG "
      "XCPU XFSZ VTALRM PROF WINCH POLL PWR SYS",
      ' ');
  static_assert(SIGBUS == 7 && SIGUSR1 == 10 && SIGSYS == 31);
  return signal >= SIGHUP && signal <= SIGSYS ? "SIG" + names[signal - 1] : fmt::format("signal {}", signal);
}

std::string Exit::describe() const {
  return signal != 0 ? "was killed by " + signal_name(signal) : fmt::format("exited with status {}", status);
}

ProcessHandle::ProcessHandle(pid_t pid)
    : handle_(static_cast<int>(syscall(pidfd_open_call, pid, 0)), "cannot watch a process (that takes Linux 5.3)") {}

bool ProcessHandle::wait(double patience_s) const {
  for (const auto start = Clock::now(); !wait_readable(handle_.get(), patience_s - seconds_since(start));) {
    if (seconds_since(start) >= patience_s) return false;
  }
  return true;
}

void ProcessHandle::signal(int signal) const { syscall(SYS_pidfd_send_signal, handle_.get(), signal, nullptr, 0); }

Child::Child(const Words& argv, const Environment& environment, int orphan_signal) {
  const Words assignments = assignments_of(environment);
  const std::vector<char*> arguments = c_strings(argv);
  std::vector<char*> variables = c_strings(assignments);
  Pipe in;
  Pipe out;
  Pipe err;
  Pipe exec_error;

  const pid_t parent = getpid();
  std::unique_lock lock(handled_mutex);
  pid_ = fork();
  if (pid_ < 0) throw_errno("cannot start " + argv.front());
  if (pid_ == 0) {
    setsid();
    for (const int changed : {SIGPIPE, SIGTERM}) static_cast<void>(std::signal(changed, SIG_DFL));
    prctl(PR_SET_PDEATHSIG, orphan_signal);
    dup2(in.read_end.get(), STDIN_FILENO);
    dup2(out.write_end.get(), STDOUT_FILENO);
    dup2(err.write_end.get(), STDERR_FILENO);
    environ = variables.data();
    if (getppid() == parent) execvp(arguments.front(), arguments.data());
    const char code = static_cast<char>(errno);
    write_all(exec_error.write_end.get(), {&code, 1});
    _exit(EXIT_FAILURE);
  }

  exec_error.write_end = {};
  if (unsigned char code = 0; read(exec_error.read_end.get(), &code, 1) == 1) {
    waitpid(pid_, nullptr, 0);
    errno = code;
    throw_errno("cannot start " + shell_quote(argv.front()));
  }
  handle_ = ProcessHandle(pid_);
  handled_children.insert(pid_);
  lock.unlock();
  input = std::move(in.write_end);
  output = Reader(std::move(out.read_end));
  errors = Reader(std::move(err.read_end));
}

Child::~Child() {
  signal(SIGKILL);
  if (!exit_ && handle_.wait(1)) exit();
  const std::lock_guard lock(handled_mutex);
  handled_children.extract(pid_);
}

std::optional<Exit> Child::exit() {
  if (exit_) return exit_;
  siginfo_t info{};
  // If it cannot be waited for, `end_descendants` has killed and reaped it.
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG) != 0) exit_ = Exit{0, SIGKILL};
  if (info.si_pid != 0) exit_ = info.si_code == CLD_EXITED ? Exit{info.si_status, 0} : Exit{0, info.si_status};
  return exit_;
}

void Child::signal(int signal) const {
  if (!handle_.wait(0)) kill(-pid_, signal);
}

bool Child::has_group() const { return kill(-pid_, 0) == 0; }

std::string output_of(const Words& argv, const Environment& environment) {
  constexpr double patience_s = 10;
  Child child(argv, environment);
  std::string text;
  const auto start = Clock::now();
  for (bool over = false; !over;) {
    if (seconds_since(start) > patience_s) throw Error(fmt::format("`{}` does not end", shell_line(argv)));
    wait_readable(std::array{child.descriptor(), child.output.descriptor(), child.errors.descriptor()}, 1);
    over = child.exit().has_value();
    text += child.output.take();
    text += child.errors.take();
  }
  if (!child.exit()->ok())
    throw Error(fmt::format("`{}` {}: {}", shell_line(argv), child.exit()->describe(), trim(text)));
  return std::string(trim(text));
}

void adopt_orphans() {
  inherited_children.clear();
  for (const pid_t child : own_children()) inherited_children.insert(child);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void reap_orphans() {
  const std::lock_guard lock(handled_mutex);
  for (const pid_t child : children_of(getpid())) {
    if (!handled_children.contains(child)) waitpid(child, nullptr, WNOHANG);
  }
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const fs::directory_entry& thread : fs::directory_iterator(fmt::format("/proc/{}/task", parent), ignored)) {
    std::ifstream list(thread.path() / "children");
    children.insert(children.end(), std::istream_iterator<pid_t>(list), {});
  }
  return children;
}

void signal_children(int signal, pid_t descendant) {
  std::set<pid_t> groups;
  for (const pid_t child : children_of(getpid())) groups.insert(getpgid(child));
  if (descendant > 0) groups.insert(getpgid(descendant));
  for (const pid_t group : groups) {
    if (group <= 1 || group == getpgrp()) continue;
    kill(-group, signal);
    kill(-group, SIGCONT);
  }
}

void end_descendants(double grace_s) {
  constexpr double unkillable_s = 5;  // A process that waits for a dead disk does not even die of SIGKILL.
  std::set<pid_t> asked;
  // A child that ends hands over its own children, and a search can miss those. So it takes two that find nobody.
  int empty_searches = 0;
  for (const auto start = Clock::now(); empty_searches < 2 && seconds_since(start) < grace_s + unkillable_s;) {
    const std::vector<pid_t> children = own_children();
    empty_searches = children.empty() ? empty_searches + 1 : 0;
    for (const pid_t child : children) {
      const pid_t group = getpgid(child);
      if (group <= 1) continue;
      if (seconds_since(start) >= grace_s) {
        kill(-group, SIGKILL);
      } else if (asked.insert(group).second) {
        kill(-group, SIGTERM);
        kill(-group, SIGCONT);
      }
    }
    if (!children.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::optional<std::string> find_program(const std::string& name, const std::string& search_path) {
  const bool is_path = name.find('/') != std::string::npos;
  for (const std::string& folder : is_path ? Words{"."} : split(search_path, ':')) {
    const fs::path path = fs::path(folder) / name;
    std::error_code ignored;
    if (fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0) return fs::absolute(path).string();
  }
  return std::nullopt;
}

std::string own_folder() { return fs::read_symlink("/proc/self/exe").parent_path().string(); }

}  // namespace poseidon::launcher

// Starting and ending processes. A process is only ever signalled through a handle, or while it is an unreaped child,
// so a signal cannot reach another program that has got the same id.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>

#include "core/settings/config.h"
#include "launcher/os/descriptor.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// How a process ended: with a status, or else by a signal.
struct Exit {
  int status = 0;
  int signal = 0;

  [[nodiscard]] bool ok() const { return status == 0 && signal == 0; }
  /// As a shell would report it.
  [[nodiscard]] int code() const { return signal != 0 ? 128 + signal : status; }
  /// As in "exited with status 1" and "was killed by SIGKILL".
  [[nodiscard]] std::string describe() const;
};

/// Replaces this process with the program.
[[noreturn]] void exec_program(const Words& argv, const Environment& environment);

/// As in "SIGTERM".
std::string signal_name(int signal);

class ProcessHandle {
 public:
  ProcessHandle() = default;
  explicit ProcessHandle(pid_t pid);

  /// Readable once the process has ended.
  [[nodiscard]] int descriptor() const { return handle_.get(); }
  [[nodiscard]] bool wait(double patience_s) const;
  void signal(int signal) const;

 private:
  Descriptor handle_;
};

/// A program in a session of its own: it has no terminal to ask for a password on, and Ctrl-C does not reach it.
/// If it still runs when the Child is destroyed, it is killed.
class Child {
 public:
  /// The program is looked up in the environment's PATH. It gets `orphan_signal` if this process dies first.
  Child(const Words& argv, const Environment& environment, int orphan_signal = SIGTERM);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  Descriptor input;
  Reader output;
  Reader errors;

  [[nodiscard]] int descriptor() const { return exit_ ? -1 : handle_.descriptor(); }
  /// Empty while it runs.
  std::optional<Exit> exit();
  /// To its whole process group.
  void signal(int signal) const;
  /// Whether any process is left in that group, also after it has ended itself.
  [[nodiscard]] bool has_group() const;

 private:
  pid_t pid_ = 0;
  ProcessHandle handle_;
  std::optional<Exit> exit_;
};

/// What a program prints, on either stream. Throws if it fails, or takes more than ten seconds.
std::string output_of(const Words& argv, const Environment& environment);

/// From now on, a descendant whose parent dies becomes this process's child, so none can slip away.
void adopt_orphans();
/// Collects the adopted ones that have ended.
void reap_orphans();
/// The process's children, of which those that have ended count until they are reaped.
std::vector<pid_t> children_of(pid_t parent);
/// Once to each process group that has a child of this process in it, or the descendant unless that is 0. A process
/// that has been stopped goes on.
void signal_children(int signal, pid_t descendant);
/// Ends all descendants: with SIGTERM, and after `grace_s` with SIGKILL. It needs `adopt_orphans`.
void end_descendants(double grace_s);

/// The program's full path, or nothing.
std::optional<std::string> find_program(const std::string& name, const std::string& search_path);
/// The folder that holds this program, and Poseidon's others.
std::string own_folder();

}  // namespace poseidon::launcher

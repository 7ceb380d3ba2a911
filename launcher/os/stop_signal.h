// SIGINT, SIGTERM, SIGUSR1 and SIGHUP, as something to poll.
#pragma once

#include <string>
#include <string_view>

#include "launcher/os/process.h"

namespace poseidon::launcher {

/// A signal that is sent to all of a job's processes has reached the last of them in this time.
constexpr double signal_spread_s = 0.5;

/// Also makes a write to a closed pipe an error, and not this process's death. After a fork, call it again.
void catch_stop_signals();

/// The first that came, or 0.
int stop_signal();
/// As in "stopped by SIGTERM".
std::string stopped_by_signal();
/// Whether SIGINT has come after that. Others do not count, since `timeout` and schedulers send theirs twice.
bool is_stop_urgent();
/// For the signals of another task. This process may get the first one too, and that is no second Ctrl-C.
void note_tasks_signal(int signal);
void urge_stop();
/// Readable once one has come.
int stop_descriptor();

/// The stop signal that a process has died of, or that its status stands for. Otherwise 0.
int stop_signal_in(const Exit& exit);

/// Open MPI would answer a stop signal by ending the job at once, so its processes must get none. These words go before
/// a command, and block the signals for it.
std::string without_stop_signals();

/// Waits for a reader that is stuck, such as a pager, only until a signal comes.
void write_until_stopped(int descriptor, std::string_view text);

}  // namespace poseidon::launcher

// Schedulers and systemd signal all of a job's processes at once. Under psd_run, such a signal must not kill a rank
// before the job has had its chance to save. So it becomes a request to stop, and psd_run decides what follows.
#pragma once

#include <array>
#include <csignal>

namespace poseidon {

inline constexpr std::array stop_signals{SIGHUP, SIGINT, SIGUSR1, SIGTERM};

/// Makes this process the rank's program, and takes those stop signals that would kill it. Without psd_run, it does
/// nothing. Forked children do the same with a signal that does not come from their parent.
void take_stop_signals();

/// Goes in front of a handler that a library has set. In the rank's program, that handler still runs unless the program
/// looks at `should_stop`. In the program's children, it runs only for a signal from their parent.
void intercept_stop_signal(int signal);

}  // namespace poseidon

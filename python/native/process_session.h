// A Python process has one session, which lasts until it is closed or the process exits.
#pragma once

#include <nanobind/nanobind.h>
#include <poseidon/session.h>

#include <memory>

namespace poseidon::python {

/// At exit it is closed, or with a status other than 0, its job is failed. Python's own handlers cannot see the status.
Session& open_session(const Settings& settings);

/// Exit handlers run in reverse order, so call this once CUDA and NCCL have set theirs.
void close_before_cuda_ends(Session& session);

/// False in a forked child, which has neither the progress thread nor the right to use MPI.
bool is_sessions_process();

/// Lets Ctrl-C end the waits of other threads too, such as a GPU's backward or TensorFlow's, while the main thread
/// sleeps in the framework. Python's own handler must be in place. One that the program sets later ends this.
void watch_ctrl_c();

/// Waits no longer run Python's signal handlers. For when the interpreter is about to end.
void stop_answering_signals();

/// Throws what a signal handler has raised during this thread's last wait, if it has.
void rethrow_interrupt();

void begin_call();

/// Runs a call that may wait.
template <class Call>
auto without_gil(Call call) {
  begin_call();
  try {
    const nanobind::gil_scoped_release release;
    return call();
  } catch (const JobFailed&) {
    rethrow_interrupt();
    throw;
  }
}

/// For what waits in its destructor. A forked child leaves it alone, since the wait would never end there.
template <class T>
void destroy_without_gil(std::unique_ptr<T> object) {
  if (!is_sessions_process()) static_cast<void>(object.release());
  const nanobind::gil_scoped_release release;
  object.reset();
}

}  // namespace poseidon::python

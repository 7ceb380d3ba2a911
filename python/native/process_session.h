// A Python process has one session, which lasts until it is closed or the process exits.
#pragma once

#include <nanobind/nanobind.h>
#include <poseidon/session.h>

#include <memory>

namespace poseidon::python {

/// At exit it is closed, or with a status other than 0, its job is failed. Python's own handlers cannot see the status.
Session& open_session(const Settings& settings);

bool uses_mpi4py();

/// Exit handlers run in reverse order, so call this once CUDA and NCCL have set theirs.
void close_before_cuda_ends(Session& session);

/// False in a forked child, which has neither the progress thread nor the right to use MPI.
bool is_sessions_process();

/// Lets Ctrl-C end the waits of other threads too, such as a GPU's backward or TensorFlow's, while the main thread
/// sleeps in the framework. Python's own handler must be in place. One that the program sets later ends this.
void watch_ctrl_c();

/// Waits no longer run Python's signal handlers. For when the interpreter is about to end.
void stop_answering_signals();

/// An exception translator. If a signal handler has raised during this thread's last wait, which fails the job, Python
/// gets that exception in place of JobFailed.
void raise_interrupt(const std::exception_ptr& error, void* unused);

/// Surrounds a call that may wait.
struct WithoutGil {
  WithoutGil();
  nanobind::gil_scoped_release release;
};
using MayWait = nanobind::call_guard<WithoutGil>;

/// For what waits in its destructor. A forked child leaves it alone, since the wait would never end there.
template <class T>
void destroy_without_gil(std::unique_ptr<T> object) {
  if (!is_sessions_process()) static_cast<void>(object.release());
  const nanobind::gil_scoped_release release;
  object.reset();
}

}  // namespace poseidon::python

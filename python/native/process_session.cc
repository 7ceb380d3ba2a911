#include "python/native/process_session.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/step/adapter.h"

namespace poseidon::python {
namespace {

std::atomic<pid_t> owner = 0;
std::atomic<bool> answers_signals = true;
thread_local std::optional<nanobind::python_error> interrupt;

std::atomic<unsigned> ctrl_c_count = 0;
thread_local unsigned ctrl_c_count_before_call = 0;
void (*pythons_handler)(int) = nullptr;

void count_ctrl_c(int signal) {
  ++ctrl_c_count;
  pythons_handler(signal);
}

bool is_interrupted() {
  if (!answers_signals) return false;
  // Python runs signal handlers on the main thread alone.
  if (syscall(SYS_gettid) != getpid()) return ctrl_c_count != ctrl_c_count_before_call;
  const nanobind::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return false;
  interrupt.emplace();
  return true;
}

void close_at_exit(int status, void* pointer) {
  if (!is_sessions_process()) return;
  Session& session = *static_cast<Session*>(pointer);
  try {
    if (status != 0 && session.size() + session.server_count() > 1) {
      Adapter::fail(session, "it exited with status " + std::to_string(status));
    }
    session.close();
  } catch (const Error&) {
    if (status == 0) std::_Exit(EXIT_FAILURE);  // The cause has been printed.
  }
}

}  // namespace

bool uses_mpi4py() { return PyDict_GetItemString(PyImport_GetModuleDict(), "mpi4py.MPI") != nullptr; }

Session& open_session(const Settings& settings) try {
  const nanobind::gil_scoped_release release;
  auto* const session = new Session(settings);  // A daemon thread may be using it until the very end.
  owner = getpid();
  Adapter::set_interrupt_check(*session, is_interrupted);
  on_exit(close_at_exit, session);
  return *session;
} catch (const JobFailed&) {
  // No session is left to stop mpi4py's MPI_Finalize, which would wait for ranks that have gone.
  if (uses_mpi4py()) Py_AtExit([] { std::_Exit(EXIT_FAILURE); });
  throw;
}

void close_before_cuda_ends(Session& session) {
  static std::once_flag once;
  std::call_once(once, [&] { on_exit(close_at_exit, &session); });
}

bool is_sessions_process() { return owner == getpid(); }

void watch_ctrl_c() {
  struct sigaction action {};
  sigaction(SIGINT, nullptr, &action);
  pythons_handler = std::exchange(action.sa_handler, count_ctrl_c);
  sigaction(SIGINT, &action, nullptr);
  Adapter::intercept_stop_signal(SIGINT);
}

WithoutGil::WithoutGil() {
  if (!is_sessions_process()) throw Error("a forked process cannot use its parent's session");
  ctrl_c_count_before_call = ctrl_c_count;
}

void stop_answering_signals() { answers_signals = false; }

void raise_interrupt(const std::exception_ptr& error, void* /*unused*/) {
  if (!interrupt) std::rethrow_exception(error);
  interrupt->restore();
  interrupt.reset();
}

}  // namespace poseidon::python

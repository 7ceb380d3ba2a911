#include "launcher/rank.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "launcher/keeper.h"
#include "launcher/process.h"
#include "launcher/stop_signal.h"
#include "launcher/variables.h"

namespace poseidon::launcher {
namespace {

/// After a failure, Open MPI's daemon is ended by mpirun. If its host is cut off, that word never comes.
void outlast(const ProcessHandle& daemon) {
  constexpr double patience_s = 5;
  if (daemon.wait(patience_s)) return;
  daemon.signal(SIGTERM);
  if (!daemon.wait(3)) daemon.signal(SIGKILL);
}

int be_keeper(const Fields& order, int rank, const Descriptor& front, const ProcessHandle& daemon) {
  setsid();
  catch_stop_signals();
  adopt_orphans();
  const int status = keep_rank(order, rank, front.get());
  const auto byte = static_cast<char>(status);
  write_all(front.get(), {&byte, 1});
  // The daemon takes a rank for ended only once these are closed.
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  if (status != EXIT_SUCCESS) outlast(daemon);
  return EXIT_SUCCESS;
}

int be_front(const Descriptor& keeper, const ProcessHandle& daemon) {
  catch_stop_signals();
  while (!wait_readable(std::array{keeper.get(), stop_descriptor(), daemon.descriptor()}, 3600)) {
  }
  shutdown(keeper.get(), SHUT_WR);
  while (!wait_readable(keeper.get(), 3600)) {
  }
  if (unsigned char status = 0; read(keeper.get(), &status, 1) == 1) return status;
  end_descendants(0);
  return EXIT_FAILURE;
}

}  // namespace

int run_rank(const Fields& order) {
  const std::optional<std::int64_t> rank = to_integer(value_of(process_environment(), "OMPI_COMM_WORLD_RANK"));
  if (!rank) throw Error("only Open MPI's mpirun can start a rank");
  const ProcessHandle daemon(getppid());
  adopt_orphans();
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("cannot start the keeper");
  const pid_t keeper = fork();
  if (keeper < 0) throw_errno("cannot start the keeper");
  close(ends[keeper == 0 ? 0 : 1]);
  const Descriptor other(ends[keeper == 0 ? 1 : 0]);
  return keeper == 0 ? be_keeper(order, static_cast<int>(*rank), other, daemon) : be_front(other, daemon);
}

}  // namespace poseidon::launcher

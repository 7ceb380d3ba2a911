#include "launcher/rank/rank.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/base/clock.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/variables.h"
#include "launcher/rank/rank_ending.h"

namespace poseidon::launcher {
namespace {

/// After a failure, Open MPI's daemon is ended by mpirun. If its host is cut off, that word never comes.
void outlast(const ProcessHandle& daemon, pid_t daemons_id, double grace_s) {
  constexpr double patience_s = 5;
  const auto start = Clock::now();
  // Its other ranks may still be saving.
  do {
    if (daemon.wait(patience_s)) return;
  } while (!children_of(daemons_id).empty() && seconds_since(start) < notice_failure_s + grace_s);
  daemon.signal(SIGKILL);
}

/// Whoever signals psd_run by its name then misses the keeper, which would think that its program had been signalled.
void take_keepers_name() {
  constexpr const char* name = "keeper";
  prctl(PR_SET_NAME, name);
  const std::span<char> title(program_invocation_name, std::strlen(program_invocation_name));
  std::ranges::fill(title, ' ');
  std::string_view(name).copy(title.data(), title.size());
}

int be_keeper(const KeeperArguments& arguments, const Descriptor& front, const ProcessHandle& daemon,
              pid_t daemons_id) {
  setsid();
  take_keepers_name();
  catch_stop_signals();
  adopt_orphans();
  const int status = keep_rank(arguments, front.get());
  const auto byte = static_cast<char>(status);
  write_all(front.get(), {&byte, 1});
  // The daemon takes a rank for ended only once these are closed.
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  if (status != EXIT_SUCCESS) outlast(daemon, daemons_id, arguments.grace_s);
  return EXIT_SUCCESS;
}

int be_front(const Descriptor& keeper, const ProcessHandle& daemon) {
  catch_stop_signals();
  while (!wait_readable(std::array{keeper.get(), daemon.descriptor()}, 3600)) {
  }
  shutdown(keeper.get(), SHUT_WR);
  while (!wait_readable(keeper.get(), 3600)) {
  }
  if (unsigned char status = 0; read(keeper.get(), &status, 1) == 1) return status;
  end_descendants(0);
  return EXIT_FAILURE;
}

}  // namespace

int run_rank(const Words& words) {
  const std::optional<int> rank = to_number<int>(value_of(process_environment(), "OMPI_COMM_WORLD_RANK"));
  if (!rank || words.size() != 3) throw Error("only psd_run's mpirun can start a rank");
  const KeeperArguments arguments{*rank, Endpoint::parse(words[0]), std::stod(words[1]), std::stod(words[2])};
  const pid_t daemons_id = getppid();
  const ProcessHandle daemon(daemons_id);
  adopt_orphans();
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("cannot start the keeper");
  const pid_t keeper = fork();
  if (keeper < 0) throw_errno("cannot start the keeper");
  close(ends[keeper == 0 ? 0 : 1]);
  const Descriptor other(ends[keeper == 0 ? 1 : 0]);
  return keeper == 0 ? be_keeper(arguments, other, daemon, daemons_id) : be_front(other, daemon);
}

}  // namespace poseidon::launcher

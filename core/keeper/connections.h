// The TCP connections that Open MPI opens between ranks. It has no parameters for what is done to them here.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <vector>

namespace poseidon {

/// While the network is away, TCP doubles its pause between two tries, and may sleep for long after it is back. This
/// keeps the pause as short as lets the connection outlast `timeout_s`. Linux knows how since 6.15.
void shorten_retries(int socket, double timeout_s);

class Connections {
 public:
  /// Make it before MPI starts.
  Connections();

  /// Takes on those that this process has opened since, once it has heard from every rank.
  ///
  /// Open MPI aborts a process whose peer closes a connection, even in the middle of a save. So the rank's keeper gets
  /// a copy of each, and holds them open when the program has died.
  void adopt(double timeout_s);

  /// The longest pause that TCP may now be making, on either side, before it tries again. It is 0 while all peers'
  /// hosts answer.
  [[nodiscard]] double retry_pause_s() const;
  /// The longest of their round trips. Each is the shortest that Linux has seen in five minutes, so no queue is in it.
  [[nodiscard]] double round_trip_s() const;
  /// As `Wire::limit_unsent`. It also holds for those that are taken on later.
  void limit_unsent(std::size_t size_bytes);

 private:
  std::map<ino_t, int> earlier_;
  std::vector<int> sockets_;
  std::size_t most_unsent_bytes_ = 0;  ///< 0 is the system's default.
};

}  // namespace poseidon

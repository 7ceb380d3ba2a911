// The little that Poseidon asks of MPI. No call blocks, and one thread calls at a time.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "core/base/bytes.h"

namespace poseidon {

/// Carries packets between ranks. Those from one rank to another are probed in the order in which they were sent.
class Wire {
 public:
  using Done = std::function<void()>;

  struct Packet {
    int peer = 0;
    int tag = 0;
    std::size_t size_bytes = 0;
  };

  virtual ~Wire() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// `done` runs in a later `complete`, once the bytes may be reused. With `confirm`, the peer has them by then.
  virtual void send(int peer, int tag, ConstBytes bytes, bool confirm, Done done) = 0;

  /// The next packet that has come, which the caller must `accept` before it probes again.
  virtual std::optional<Packet> probe() = 0;
  /// `done` runs when the bytes are there: in this call, or in a later `complete`.
  virtual void accept(Bytes into, Done done) = 0;

  virtual void complete() = 0;
  /// Whether every `done` has run.
  [[nodiscard]] virtual bool drained() const = 0;

  /// Call it once a packet has come from every rank. From then on, the wire outlasts an outage of `timeout_s`.
  virtual void secure(double /*timeout_s*/) {}
  /// How long after an outage the wire may still be silent. It is 0 while there is none.
  [[nodiscard]] virtual double recovery_s() const { return 0; }
  /// To the farthest peer, without any time in queues. It is 0 if the wire cannot tell.
  [[nodiscard]] virtual double round_trip_s() const { return 0; }

  /// From now on, the system takes no more for a peer while it has so many bytes that it has not begun to send.
  virtual void limit_unsent(std::size_t /*size_bytes*/) {}
  /// What the system has not taken yet, of the packets for the peer that ask for no confirmation.
  [[nodiscard]] virtual std::size_t backlog_bytes(int /*peer*/) const { return 0; }

  /// `action` runs if the program finalises MPI before it has closed the wire, while MPI still works.
  virtual void before_mpi_ends(const std::function<void()>& /*action*/) {}

  /// Ends in good order. Every rank calls it, once nothing more will be sent. A wire that is destroyed without it is
  /// abandoned, which makes the launcher end the job when this process exits.
  virtual void close() = 0;
};

/// For a process that is the whole job.
std::unique_ptr<Wire> make_solo_wire();

/// Joins MPI_COMM_WORLD, and initialises MPI unless the program has. Throws if the others do not come in `patience_s`.
std::unique_ptr<Wire> make_mpi_wire(double patience_s);

/// Whether the program has initialised MPI itself.
bool mpi_is_initialized();

/// The program uses MPI too. If a wire has initialised that, it lasts until the process exits or the program ends it.
void share_mpi_with_program();

}  // namespace poseidon

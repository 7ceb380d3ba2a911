// Decides what goes on the wire next.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/base/clock.h"
#include "core/base/task.h"
#include "core/transport/flight.h"
#include "core/transport/message.h"
#include "core/transport/timeline.h"
#include "core/transport/wire.h"

namespace poseidon {

/// How fast fragments are fed to one kind of link.
struct Pacing {
  std::size_t fragment_bytes = 0;
  /// After so many bytes, a peer is asked to confirm that they have come.
  std::size_t burst_bytes = 0;
  /// The most that awaits confirmation, from all peers together, beyond the link's `Flight`. Bytes on the wire cannot
  /// be overtaken, so a more urgent message may have to wait for these. They must also last while the progress thread
  /// sleeps.
  std::size_t window_bytes = 0;
};

/// For how long a link has had bytes that awaited confirmation, and how many were confirmed in that time. The ratio is
/// the rate at which this rank's traffic really gets through, with the latency in it.
struct LinkUse {
  double busy_s = 0;
  std::uint64_t bytes = 0;
};

/// Sends the granted and released bytes of the most urgent message, in turns among peers that are equally urgent.
class SendQueue {
 public:
  SendQueue(Wire& wire, Timeline& timeline, const Pacing& network, const Pacing& memory);

  /// Ranks on this host have a window of their own, since they do not use the link.
  void set_local(int peer) { peers_[peer].link = &memory_; }
  /// The rate is the flight's first guess.
  void set_network_pacing(const Pacing& pacing, double bytes_per_s);
  [[nodiscard]] const Pacing& network_pacing() const { return network_.pacing; }

  void add(const Outgoing& message, Latch& done);
  void release(int peer, const MessageId& id, std::size_t released_bytes);
  void grant(int peer, const MessageId& id, int tag, std::size_t size_bytes, bool may_be_shorter);

  /// Puts fragments on the wire until the windows are full. Returns whether there were any.
  bool pump();

  [[nodiscard]] std::size_t unconfirmed_network_bytes() const { return network_.unconfirmed_bytes; }
  [[nodiscard]] std::size_t network_flight_bytes() const { return network_.flight.bytes(); }
  [[nodiscard]] LinkUse network_use() const { return network_.use; }
  [[nodiscard]] bool has_message(int peer, Channel channel) const;
  /// Drops every message, without telling those who wait. Fragments on the wire stay there.
  void cancel();

 private:
  struct Link {
    Pacing pacing;
    std::size_t unconfirmed_bytes = 0;
    LinkUse use = {};
    Clock::time_point busy_since = {};
    Flight flight = {};

    [[nodiscard]] bool is_full() const { return unconfirmed_bytes >= pacing.window_bytes + flight.bytes(); }
  };

  /// Made by the message or by its grant, whichever comes first.
  struct Entry {
    Outgoing message;
    Latch* done = nullptr;
    std::uint64_t sequence = 0;
    std::optional<int> tag;
    std::size_t granted_bytes = 0;
    bool may_be_shorter = false;
    std::size_t sent_bytes = 0;
    std::size_t fragments_on_wire = 0;
  };

  struct Peer {
    Link* link = nullptr;
    std::map<MessageId, Entry> entries;
    std::map<std::pair<Priority, std::uint64_t>, Entry*> sendable;
    std::size_t unconfirmed_bytes = 0;
    std::size_t burst_bytes = 0;  ///< Sent since the last fragment that asked for a confirmation.
    std::uint64_t last_turn = 0;
  };

  void queue_if_sendable(Entry& entry);
  Peer* next_peer();
  void send_fragment(Peer& peer);
  /// Returns what to do when the peer has confirmed its burst, which ends with that fragment.
  Wire::Done end_burst(Peer& peer, std::size_t fragment_bytes);
  void measure_round_trip(Clock::time_point now);

  Wire& wire_;
  Timeline& timeline_;
  Link network_;
  Link memory_;
  std::vector<Peer> peers_;
  std::set<int> sendable_peers_;
  Clock::time_point round_trip_measured_;
  std::uint64_t counter_ = 0;
  bool cancelled_ = false;
};

}  // namespace poseidon

// Decides what goes on the wire next.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "core/base/clock.h"
#include "core/base/task.h"
#include "core/transport/control_packets.h"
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
  std::size_t allowance_bytes = 0;  ///< For eager messages, beyond what a long link needs.
};

/// For how long a link has had bytes that awaited confirmation, and how many were confirmed in that time. The ratio is
/// the rate at which this rank's traffic really gets through, with the latency in it.
struct LinkUse {
  double busy_s = 0;
  std::uint64_t bytes = 0;
};

/// Sends the bytes of the most urgent message that may leave, in turns among peers that are equally urgent.
class SendQueue {
 public:
  SendQueue(Wire& wire, ControlPackets& control, Timeline& timeline, const Pacing& network, const Pacing& memory);

  /// Ranks on this host have a window of their own, since they do not use the link.
  void set_local(int peer) { peers_[peer].link = &memory_; }
  /// So have the other ranks of this site, or they would have to take turns with the slow link's traffic.
  void set_near(int peer, const Pacing& pacing) {
    site_.pacing = pacing;
    peers_[peer].link = &site_;
  }
  /// The rate is the flight's first guess.
  void set_network_pacing(const Pacing& pacing, double bytes_per_s);
  [[nodiscard]] const Pacing& network_pacing() const { return network_.pacing; }

  void add(const Outgoing& message, Latch& done);
  void release(int peer, const MessageId& id, std::size_t released_bytes);
  void grant(int peer, const MessageId& id, int tag, std::size_t size_bytes, bool may_be_shorter);
  /// Ends the eager messages of the id's round, none of which will be granted.
  void withdraw(const MessageId& id);

  /// Puts fragments on the wire until the windows are full, or they have about so many bytes. Returns their bytes.
  std::size_t pump(std::size_t most_bytes);

  /// Times a round trip now and then, after traffic. Call it while nothing is due from other hosts.
  void start_trip();
  /// A large packet that comes ends it early. The answer may be queued behind more, so its time would say nothing.
  void end_trip(bool is_whole);

  [[nodiscard]] std::size_t unconfirmed_network_bytes() const { return network_.unconfirmed_bytes; }
  [[nodiscard]] std::size_t network_flight_bytes() const { return network_.flight.bytes(); }
  [[nodiscard]] LinkUse network_use() const { return network_.use; }
  void add_busy_peers(Channel channel, std::set<int>& peers) const;
  /// Drops every message, without telling those who wait. Fragments on the wire stay there.
  void cancel();

 private:
  struct Entry;

  struct Link {
    Pacing pacing;
    std::size_t unconfirmed_bytes = 0;
    LinkUse use = {};
    Clock::time_point busy_since = {};
    Flight flight = {};
    std::size_t ungranted_bytes = 0;  ///< They have left, and their receivers may be holding them.
    std::set<Entry*> starved = {};    ///< Eager messages that wait for allowance, or for their grant.

    [[nodiscard]] bool is_long() const { return flight.bytes() > pacing.burst_bytes; }
    [[nodiscard]] bool is_full() const { return unconfirmed_bytes >= pacing.window_bytes + flight.bytes(); }
    /// A roll call and a grant take a round trip, and each may queue behind another's worth of traffic.
    [[nodiscard]] bool has_allowance() const { return ungranted_bytes < pacing.allowance_bytes + 2 * flight.bytes(); }
  };

  /// Made by the message or by its grant, whichever comes first. It lasts until both are over.
  struct Entry {
    Outgoing message;
    Latch* done = nullptr;  ///< Null before the message has come, and once it has left.
    Link* link = nullptr;
    std::uint64_t sequence = 0;
    std::optional<int> tag;
    std::size_t granted_bytes = 0;
    bool may_be_shorter = false;
    std::size_t sent_bytes = 0;
    std::size_t ungranted_bytes = 0;
    std::size_t fragments_on_wire = 0;

    [[nodiscard]] bool awaits_grant() const {
      return !tag && needs_grant(message.is_eager, message.is_sized, message.bytes.size());
    }
  };

  struct Peer {
    Link* link = nullptr;  ///< Null for the network.
    std::map<MessageId, Entry> entries;
    std::map<std::pair<Priority, std::uint64_t>, Entry*> sendable;
    std::size_t unconfirmed_bytes = 0;
    std::size_t burst_bytes = 0;  ///< Sent since the last fragment that asked for a confirmation.
    std::uint64_t last_turn = 0;
  };

  Link& link_of(const Peer& peer) { return peer.link != nullptr ? *peer.link : network_; }
  void queue_if_sendable(Entry& entry);
  void unqueue(Entry& entry);
  static void return_allowance(Entry& entry);
  void end_if_sent(Entry& entry);
  Peer* next_peer();
  /// Returns its size.
  std::size_t send_fragment(Peer& peer, Entry& entry);
  void send_copy(Entry& entry, ConstBytes fragment, const Wire::Done& confirmed);
  void send_granted(Entry& entry, int tag, ConstBytes fragment, const Wire::Done& confirmed);
  /// Returns what to do when the peer has confirmed its burst, which ends with that fragment.
  Wire::Done end_burst(Peer& peer, std::size_t fragment_bytes);
  void measure_round_trip(Clock::time_point now);

  Wire& wire_;
  ControlPackets& control_;
  Timeline& timeline_;
  Link network_;
  Link site_;
  Link memory_;
  std::unordered_map<int, Peer> peers_;
  std::set<int> sendable_peers_;
  Clock::time_point round_trip_measured_;
  std::optional<int> untimed_peer_;
  Clock::time_point trip_started_;
  bool is_on_trip_ = false;
  std::uint64_t counter_ = 0;
  bool cancelled_ = false;
};

}  // namespace poseidon

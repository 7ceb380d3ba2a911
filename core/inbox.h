// Takes packets off the wire, and hands them on in the order in which each peer sent them.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <vector>

#include "core/buffer.h"
#include "core/message.h"
#include "core/task.h"
#include "core/wire.h"

namespace poseidon {

/// The tag of a packet of notes. Any other tag is one that the receiver has granted to a message.
constexpr int kNotesTag = 0;

class Inbox {
 public:
  using NotesHandler = std::function<void(int peer, ConstBytes packet)>;

  struct Traffic {
    bool any_fragment = false;
    bool more_may_wait = false;
  };

  Inbox(Wire& wire, NotesHandler on_notes);

  /// Returns the tag to grant.
  int add(Incoming message, Latch& done);

  /// Takes a bounded number of packets, so that sending gets its turn.
  Traffic drain();

  /// Counts up whenever something comes from the peer.
  [[nodiscard]] std::uint64_t packets_from(int peer) const { return peers_[peer].packets; }
  [[nodiscard]] bool has_message(int peer, Channel channel) const;
  /// From now on fragments are dropped, without telling those who wait. Notes still come through.
  void cancel() { cancelled_ = true; }

 private:
  struct Slot {
    Incoming message;
    Latch* done = nullptr;  ///< Null while the slot is free.
    std::size_t accepted_bytes = 0;
  };

  struct Arrival {
    int tag = kNotesTag;
    std::size_t offset = 0;
    Bytes bytes;
    Buffer scratch;
    bool complete = false;
  };

  struct Peer {
    std::deque<Slot> slots;  ///< By tag, from 1.
    std::vector<int> free_tags;
    std::deque<Arrival> arrivals;
    std::uint64_t packets = 0;
  };

  void accept(const Wire::Packet& packet);
  void deliver_complete(int rank);
  void deliver_fragment(Peer& peer, const Arrival& arrival);

  Wire& wire_;
  NotesHandler on_notes_;
  std::vector<Peer> peers_;
  BufferPool scratch_;
  bool cancelled_ = false;
};

}  // namespace poseidon

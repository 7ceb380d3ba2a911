// Takes packets off the wire, and hands them on in the order in which each peer sent them.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/task.h"
#include "core/transport/message.h"
#include "core/transport/timeline.h"
#include "core/transport/wire.h"

namespace poseidon {

class ReceiveQueue {
 public:
  using ControlHandler = std::function<void(int peer, ConstBytes packet)>;

  ReceiveQueue(Wire& wire, Timeline& timeline, ControlHandler on_control);

  void set_local(int peer) { peers_[peer].is_local = true; }
  [[nodiscard]] bool is_local(int peer) const { return peers_[peer].is_local; }

  /// Returns the tag to grant.
  int add(Incoming message, Latch& done);

  /// Takes the packet that the wire has just probed.
  void accept(const Wire::Packet& packet);

  /// Counts up whenever something comes from the peer.
  [[nodiscard]] std::uint64_t packets_from(int peer) const { return peers_[peer].packets; }
  /// What has been granted to other hosts and has not come yet.
  [[nodiscard]] std::size_t due_network_bytes() const { return due_network_bytes_; }
  [[nodiscard]] bool has_message(int peer, Channel channel) const;
  /// From now on fragments are dropped, without telling those who wait. Control messages still come through.
  void cancel() { cancelled_ = true; }

 private:
  struct Slot {
    Incoming message;
    Latch* done = nullptr;  ///< Null while the slot is free.
    std::size_t accepted_bytes = 0;
  };

  struct Arrival {
    int tag = control_tag;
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
    bool is_local = false;
  };

  void deliver_complete(int rank);
  void deliver_fragment(Peer& peer, const Arrival& arrival);

  Wire& wire_;
  Timeline& timeline_;
  ControlHandler on_control_;
  std::vector<Peer> peers_;
  BufferPool scratch_;
  std::size_t due_network_bytes_ = 0;
  bool cancelled_ = false;
};

}  // namespace poseidon

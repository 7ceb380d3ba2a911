// Takes packets off the wire, and hands them on in the order in which each peer sent them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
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
  [[nodiscard]] bool is_local(int peer) const { return peers_.at(peer).is_local; }

  /// Returns the tag to grant.
  int add(Incoming message, Latch& done);

  /// Takes the packet that the wire has just probed.
  void accept(const Wire::Packet& packet);
  /// Takes an `EagerHeader` and its fragment.
  void take_eager(int rank, ConstBytes payload);
  /// Hands on what has been held for the messages that were added since. Returns whether there was any.
  bool deliver_held();
  /// Drops the eager messages of the id's round, also those that are still to come.
  void refuse(const MessageId& id);

  /// Counts up whenever something comes from the peer.
  [[nodiscard]] std::uint64_t packets_from(int peer) const {
    return peers_.contains(peer) ? peers_.at(peer).packets : 0;
  }
  [[nodiscard]] std::uint64_t fragments_taken() const { return fragments_taken_; }
  /// What has been granted to other hosts and has not come yet.
  [[nodiscard]] std::size_t due_network_bytes() const { return due_network_bytes_; }
  void add_busy_peers(Channel channel, std::set<int>& peers) const;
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
    /// A fragment's, unless an earlier packet may have more of its message, and has not been read.
    std::optional<std::size_t> offset;
    Bytes bytes;
    Buffer scratch;
    bool complete = false;
  };

  struct Peer {
    std::deque<Slot> slots;  ///< By tag, from 1.
    std::vector<int> free_tags;
    std::map<MessageId, int> eager_tags;
    std::map<MessageId, std::vector<ByteString>> held;
    std::deque<Arrival> arrivals;
    std::size_t arrivals_without_offset = 0;
    std::uint64_t packets = 0;
    bool is_local = false;
  };

  /// Returns the offset of the message's next fragment.
  std::size_t place(Peer& peer, int tag, std::size_t size_bytes);
  void deliver_complete(int rank);
  void deliver_eager(Peer& peer, ConstBytes payload);
  void deliver_copy(Peer& peer, int tag, ConstBytes fragment);
  void deliver_fragment(Peer& peer, int tag, std::size_t offset, ConstBytes fragment);

  Wire& wire_;
  Timeline& timeline_;
  ControlHandler on_control_;
  std::unordered_map<int, Peer> peers_;
  std::vector<std::pair<int, MessageId>> held_and_added_;
  std::set<MessageId> refused_;
  std::uint64_t fragments_taken_ = 0;
  BufferPool scratch_;
  std::size_t due_network_bytes_ = 0;
  bool cancelled_ = false;
};

}  // namespace poseidon

// Gathers the control messages for each peer into packets, so that those of one moment cost one call to the wire.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/transport/message.h"
#include "core/transport/wire.h"

namespace poseidon {

class ControlPackets {
 public:
  explicit ControlPackets(Wire& wire) : wire_(wire) {}

  /// The payload is `head` and then `tail`. On its way it stays aligned for any value.
  void add(int peer, const MessageId& id, ConstBytes head, ConstBytes tail = {}) {
    const std::size_t size_bytes = head.size() + tail.size();
    if (unsent_[peer].size() + size_bytes > packet_bytes) flush(peer);
    ByteString& packet = unsent_[peer];
    if (packet.capacity() == 0 && !spare_.empty()) {
      packet = std::move(spare_.back());
      spare_.pop_back();
    }
    write(packet, id);
    write<std::uint64_t>(packet, size_bytes);
    for (const ConstBytes part : {head, tail}) packet.insert(packet.end(), part.begin(), part.end());
    packet.resize(packet.size() + padding_after(size_bytes));
  }

  /// `confirmed` runs once the peer has the packet.
  void flush(int peer, const Wire::Done& confirmed = {}) {
    auto packet = std::make_shared<ByteString>(std::move(unsent_[peer]));
    unsent_.erase(peer);
    if (packet->empty() && !confirmed) return;
    wire_.send(peer, control_tag, *packet, confirmed != nullptr, [this, packet, confirmed] {
      if (confirmed) confirmed();
      if (spare_.size() >= most_spare_packets || packet->capacity() > 2 * packet_bytes) return;
      packet->clear();
      spare_.push_back(std::move(*packet));
    });
  }
  void flush() {
    while (!empty()) flush(unsent_.begin()->first);
  }
  [[nodiscard]] bool empty() const { return unsent_.empty(); }

  /// Calls `take(id, payload)` for each message in a packet.
  template <class Take>
  static void unpack(ConstBytes packet, Take take) {
    while (!packet.empty()) {
      ByteReader reader(packet);
      const auto id = reader.read<MessageId>();
      const ConstBytes payload = reader.read_bytes();
      packet = packet.subspan(payload.data() - packet.data() + payload.size() + padding_after(payload.size()));
      take(id, payload);
    }
  }

 private:
  static constexpr std::size_t packet_bytes = network_fragment_bytes + 3 * kibibyte;
  static constexpr std::size_t most_spare_packets = 8;
  static constexpr std::size_t padding_after(std::size_t size_bytes) { return -size_bytes % alignof(double); }

  Wire& wire_;
  std::map<int, ByteString> unsent_;
  std::vector<ByteString> spare_;  ///< Fresh pages would cost more than the copy.
};

}  // namespace poseidon

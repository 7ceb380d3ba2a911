#include "core/transport/receive_queue.h"

#include <algorithm>

namespace poseidon {

ReceiveQueue::ReceiveQueue(Wire& wire, Timeline& timeline, ControlHandler on_control)
    : wire_(wire), timeline_(timeline), on_control_(std::move(on_control)), peers_(wire.size()) {}

int ReceiveQueue::add(Incoming message, Latch& done) {
  Peer& peer = peers_[message.peer];
  if (peer.free_tags.empty()) {
    peer.slots.emplace_back();
    peer.free_tags.push_back(static_cast<int>(peer.slots.size()));
  }
  const int tag = peer.free_tags.back();
  peer.free_tags.pop_back();
  done.add();
  timeline_.open_message(message.id);
  if (!peer.is_local) due_network_bytes_ += message.size_bytes;
  peer.slots[tag - 1] = {std::move(message), &done};
  return tag;
}

void ReceiveQueue::accept(const Wire::Packet& packet) {
  Peer& peer = peers_[packet.peer];
  ++peer.packets;
  Arrival& arrival = peer.arrivals.emplace_back();
  arrival.tag = packet.tag;
  if (packet.tag != control_tag && !cancelled_) {
    Slot& slot = peer.slots.at(packet.tag - 1);
    timeline_.move_fragment(slot.message.id, /*sent_bytes=*/0);
    arrival.offset = slot.accepted_bytes;
    slot.accepted_bytes += packet.size_bytes;
    if (!peer.is_local) due_network_bytes_ -= packet.size_bytes;
    if (slot.message.into != nullptr) arrival.bytes = {slot.message.into + arrival.offset, packet.size_bytes};
  }
  if (arrival.bytes.empty() && packet.size_bytes > 0) {
    arrival.scratch = scratch_.take(packet.size_bytes);
    arrival.bytes = arrival.scratch.bytes().first(packet.size_bytes);
  }
  wire_.accept(arrival.bytes, [this, &arrival, rank = packet.peer] {
    arrival.complete = true;
    deliver_complete(rank);
  });
}

void ReceiveQueue::deliver_complete(int rank) {
  Peer& peer = peers_[rank];
  while (!peer.arrivals.empty() && peer.arrivals.front().complete) {
    Arrival arrival = std::move(peer.arrivals.front());
    peer.arrivals.pop_front();
    if (arrival.tag == control_tag) {
      on_control_(rank, arrival.bytes);
    } else if (!cancelled_) {
      deliver_fragment(peer, arrival);
    }
    if (!arrival.scratch.bytes().empty()) scratch_.give_back(std::move(arrival.scratch));
  }
}

void ReceiveQueue::deliver_fragment(Peer& peer, const Arrival& arrival) {
  Slot& slot = peer.slots[arrival.tag - 1];
  if (slot.message.is_sized && arrival.offset == 0) {
    const std::size_t size_bytes = size_prefix_bytes + ByteReader(arrival.bytes).read<std::uint64_t>();
    if (!peer.is_local) due_network_bytes_ -= slot.message.size_bytes - size_bytes;
    slot.message.size_bytes = size_bytes;
  }
  if (slot.message.on_fragment) slot.message.on_fragment(arrival.offset, arrival.bytes);
  if (arrival.offset + arrival.bytes.size() < slot.message.size_bytes) return;
  slot.done->count_down();
  timeline_.close_message(slot.message.id);
  slot = {};
  peer.free_tags.push_back(arrival.tag);
}

bool ReceiveQueue::has_message(int peer, Channel channel) const {
  return std::ranges::any_of(
      peers_[peer].slots, [&](const Slot& slot) { return slot.done != nullptr && slot.message.id.channel == channel; });
}

}  // namespace poseidon

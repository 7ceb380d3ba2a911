#include "core/transport/receive_queue.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon {

ReceiveQueue::ReceiveQueue(Wire& wire, Timeline& timeline, ControlHandler on_control)
    : wire_(wire), timeline_(timeline), on_control_(std::move(on_control)) {}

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
  if (message.is_eager) peer.eager_tags[message.id] = tag;
  if (peer.held.contains(message.id)) held_and_added_.emplace_back(message.peer, message.id);
  peer.slots[tag - 1] = {std::move(message), &done};
  return tag;
}

std::size_t ReceiveQueue::place(Peer& peer, int tag, std::size_t size_bytes) {
  Slot& slot = peer.slots.at(tag - 1);
  ++fragments_taken_;
  timeline_.move_fragment(slot.message.id, /*sent_bytes=*/0);
  if (!peer.is_local) due_network_bytes_ -= size_bytes;
  return std::exchange(slot.accepted_bytes, slot.accepted_bytes + size_bytes);
}

void ReceiveQueue::accept(const Wire::Packet& packet) {
  Peer& peer = peers_[packet.peer];
  ++peer.packets;
  Arrival& arrival = peer.arrivals.emplace_back();
  arrival.tag = packet.tag;
  if (packet.tag == control_tag || cancelled_ || peer.arrivals_without_offset > 0) {
    ++peer.arrivals_without_offset;
  } else {
    const std::size_t offset = arrival.offset.emplace(place(peer, packet.tag, packet.size_bytes));
    std::byte* const into = peer.slots[packet.tag - 1].message.into;
    if (into != nullptr) arrival.bytes = {into + offset, packet.size_bytes};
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
    if (!arrival.offset) --peer.arrivals_without_offset;
    if (arrival.tag == control_tag) {
      on_control_(rank, arrival.bytes);
    } else if (!cancelled_ && arrival.offset) {
      deliver_fragment(peer, arrival.tag, *arrival.offset, arrival.bytes);
    } else if (!cancelled_) {
      deliver_copy(peer, arrival.tag, arrival.bytes);
    }
    if (!arrival.scratch.bytes().empty()) scratch_.give_back(std::move(arrival.scratch));
  }
}

void ReceiveQueue::take_eager(int rank, ConstBytes payload) {
  const MessageId id = ByteReader(payload).read<EagerHeader>().id;
  if (cancelled_ || refused_.contains(id.first_of_round())) return;
  Peer& peer = peers_[rank];
  if (peer.eager_tags.contains(id) && !peer.held.contains(id)) return deliver_eager(peer, payload);
  peer.held[id].emplace_back(payload.begin(), payload.end());
}

bool ReceiveQueue::deliver_held() {
  if (cancelled_ || held_and_added_.empty()) return false;
  for (const auto& [rank, id] : std::exchange(held_and_added_, {})) {
    Peer& peer = peers_[rank];
    const auto held = peer.held.extract(id);
    for (const ByteString& payload : held.mapped()) deliver_eager(peer, payload);
  }
  return true;
}

void ReceiveQueue::refuse(const MessageId& id) {
  refused_.insert(id.first_of_round());
  for (auto& [rank, peer] : peers_) {
    std::erase_if(peer.held, [&](const auto& held) { return refused_.contains(held.first.first_of_round()); });
  }
}

void ReceiveQueue::deliver_eager(Peer& peer, ConstBytes payload) {
  const auto header = ByteReader(payload).read<EagerHeader>();
  const int tag = peer.eager_tags.at(header.id);
  const Incoming& message = peer.slots[tag - 1].message;
  if (message.is_sized ? header.size_bytes > message.size_bytes : header.size_bytes != message.size_bytes) {
    throw Error(fmt::format("rank {} has sent a message of {} bytes, but {} are expected", message.peer,
                            header.size_bytes, message.size_bytes));
  }
  deliver_copy(peer, tag, payload.subspan(sizeof(header)));
}

void ReceiveQueue::deliver_copy(Peer& peer, int tag, ConstBytes fragment) {
  const std::size_t offset = place(peer, tag, fragment.size());
  std::byte* const into = peer.slots[tag - 1].message.into;
  if (into != nullptr) std::ranges::copy(fragment, into + offset);
  deliver_fragment(peer, tag, offset, fragment);
}

void ReceiveQueue::deliver_fragment(Peer& peer, int tag, std::size_t offset, ConstBytes fragment) {
  Slot& slot = peer.slots[tag - 1];
  if (slot.message.is_sized && offset == 0) {
    const std::size_t size_bytes = size_prefix_bytes + ByteReader(fragment).read<std::uint64_t>();
    if (!peer.is_local) due_network_bytes_ -= slot.message.size_bytes - size_bytes;
    slot.message.size_bytes = size_bytes;
  }
  if (slot.message.on_fragment) slot.message.on_fragment(offset, fragment);
  if (offset + fragment.size() < slot.message.size_bytes) return;
  slot.done->count_down();
  timeline_.close_message(slot.message.id);
  peer.eager_tags.erase(slot.message.id);
  slot = {};
  peer.free_tags.push_back(tag);
}

void ReceiveQueue::add_busy_peers(Channel channel, std::set<int>& peers) const {
  for (const auto& [rank, peer] : peers_) {
    for (const Slot& slot : peer.slots) {
      if (slot.done != nullptr && slot.message.id.channel == channel) peers.insert(rank);
    }
  }
}

}  // namespace poseidon

#include "core/transport/send_queue.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon {

SendQueue::SendQueue(Wire& wire, Timeline& timeline, const Pacing& network, const Pacing& memory)
    : wire_(wire), timeline_(timeline), network_{network}, memory_{memory}, peers_(wire.size()) {
  for (Peer& peer : peers_) peer.link = &network_;
}

void SendQueue::set_network_pacing(const Pacing& pacing, double bytes_per_s) {
  network_.pacing = pacing;
  network_.flight.set_rate(bytes_per_s);
  measure_round_trip(Clock::now());
}

void SendQueue::measure_round_trip(Clock::time_point now) {
  network_.flight.set_round_trip(wire_.round_trip_s());
  round_trip_measured_ = now;
}

void SendQueue::add(const Outgoing& message, Latch& done) {
  if (message.bytes.empty()) return;
  done.add();
  timeline_.open_message(message.id);
  Entry& entry = peers_[message.peer].entries[message.id];
  entry.message = message;
  entry.message.released_bytes = std::min(message.released_bytes, message.bytes.size());
  entry.done = &done;
  entry.sequence = ++counter_;
  queue_if_sendable(entry);
}

void SendQueue::release(int peer, const MessageId& id, std::size_t released_bytes) {
  Entry& entry = peers_[peer].entries.at(id);
  entry.message.released_bytes = released_bytes;
  queue_if_sendable(entry);
}

void SendQueue::grant(int peer, const MessageId& id, int tag, std::size_t size_bytes, bool may_be_shorter) {
  if (cancelled_) return;
  Entry& entry = peers_[peer].entries[id];
  entry.tag = tag;
  entry.granted_bytes = size_bytes;
  entry.may_be_shorter = may_be_shorter;
  queue_if_sendable(entry);
}

void SendQueue::queue_if_sendable(Entry& entry) {
  if (entry.done == nullptr || !entry.tag) return;
  const Outgoing& message = entry.message;
  if (entry.may_be_shorter ? entry.granted_bytes < message.bytes.size() : entry.granted_bytes != message.bytes.size()) {
    throw Error(fmt::format("rank {} expects a message of {} bytes, but it has {}", message.peer, entry.granted_bytes,
                            message.bytes.size()));
  }
  if (entry.sent_bytes == message.released_bytes) return;
  peers_[message.peer].sendable.try_emplace({message.priority, entry.sequence}, &entry);
  sendable_peers_.insert(message.peer);
}

SendQueue::Peer* SendQueue::next_peer() {
  const auto order = [](const Peer& peer) {
    return std::tuple(peer.sendable.begin()->first.first, peer.unconfirmed_bytes, peer.last_turn);
  };
  Peer* best = nullptr;
  for (const int rank : sendable_peers_) {
    Peer& peer = peers_[rank];
    if (peer.link->is_full()) continue;
    if (best == nullptr || order(peer) < order(*best)) best = &peer;
  }
  return best;
}

void SendQueue::send_fragment(Peer& peer) {
  Entry& entry = *peer.sendable.begin()->second;
  const Outgoing& message = entry.message;
  const Pacing& pacing = peer.link->pacing;
  const ConstBytes fragment = message.bytes.subspan(
      entry.sent_bytes, std::min(pacing.fragment_bytes, message.released_bytes - entry.sent_bytes));
  entry.sent_bytes += fragment.size();
  ++entry.fragments_on_wire;
  timeline_.move_fragment(message.id, fragment.size());
  if (entry.sent_bytes == message.released_bytes) peer.sendable.erase(peer.sendable.begin());
  if (peer.sendable.empty()) sendable_peers_.erase(message.peer);

  peer.last_turn = ++counter_;
  peer.burst_bytes += fragment.size();
  const Wire::Done confirmed = peer.burst_bytes >= pacing.burst_bytes ? end_burst(peer, fragment.size()) : nullptr;
  // On a long link, a fragment that waited for the confirmation would keep its message from ending for a round trip.
  const bool asks_apart = confirmed && peer.link->flight.bytes() > pacing.burst_bytes;
  const bool asks = confirmed && !asks_apart;

  wire_.send(message.peer, *entry.tag, fragment, asks, [this, &peer, &entry, confirmed = asks ? confirmed : nullptr] {
    if (confirmed) confirmed();
    if (cancelled_ || --entry.fragments_on_wire > 0 || entry.sent_bytes < entry.message.bytes.size()) return;
    entry.done->count_down();
    timeline_.close_message(entry.message.id);
    peer.entries.erase(MessageId(entry.message.id));
  });
  if (asks_apart) wire_.send(message.peer, control_tag, {}, /*confirm=*/true, confirmed);
}

Wire::Done SendQueue::end_burst(Peer& peer, std::size_t fragment_bytes) {
  Link& link = *peer.link;
  const std::size_t burst_bytes = std::exchange(peer.burst_bytes, 0);
  // The burst's earlier fragments may have crossed long ago, if the link was idle.
  const bool was_idle = link.unconfirmed_bytes == 0;
  const std::size_t timed_bytes = was_idle ? fragment_bytes : burst_bytes;
  if (was_idle) link.flight.begin(link.busy_since = Clock::now());
  peer.unconfirmed_bytes += burst_bytes;
  link.unconfirmed_bytes += burst_bytes;
  return [this, &peer, &link, burst_bytes, timed_bytes] {
    const auto now = Clock::now();
    if (&link == &network_ && seconds_between(round_trip_measured_, now) > 1) measure_round_trip(now);
    link.flight.confirm(now, timed_bytes, link.is_full());
    peer.unconfirmed_bytes -= burst_bytes;
    link.unconfirmed_bytes -= burst_bytes;
    link.use.busy_s += seconds_between(std::exchange(link.busy_since, now), now);
    link.use.bytes += timed_bytes;
  };
}

bool SendQueue::pump() {
  bool any = false;
  for (Peer* peer = next_peer(); peer != nullptr; peer = next_peer()) {
    send_fragment(*peer);
    any = true;
  }
  return any;
}

bool SendQueue::has_message(int peer, Channel channel) const {
  return std::ranges::any_of(peers_[peer].entries, [&](const auto& entry) {
    return entry.first.channel == channel && entry.second.done != nullptr;
  });
}

void SendQueue::cancel() {
  cancelled_ = true;
  sendable_peers_.clear();
  for (Peer& peer : peers_) {
    peer.sendable.clear();
    peer.entries.clear();
  }
}

}  // namespace poseidon

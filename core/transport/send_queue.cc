#include "core/transport/send_queue.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon {

SendQueue::SendQueue(Wire& wire, ControlPackets& control, Timeline& timeline, const Pacing& network,
                     const Pacing& memory)
    : wire_(wire), control_(control), timeline_(timeline), network_{network}, site_{network}, memory_{memory} {
  wire.limit_unsent(network.window_bytes);
}

void SendQueue::set_network_pacing(const Pacing& pacing, double bytes_per_s) {
  network_.pacing = pacing;
  network_.flight.set_rate(bytes_per_s);
  wire_.limit_unsent(pacing.window_bytes);
  measure_round_trip(Clock::now());
}

void SendQueue::measure_round_trip(Clock::time_point now) {
  network_.flight.set_round_trip(wire_.round_trip_s());
  round_trip_measured_ = now;
}

void SendQueue::start_trip() {
  constexpr double pause_s = 0.25;
  if (!untimed_peer_ || network_.unconfirmed_bytes > 0 || seconds_since(trip_started_) < pause_s) return;
  trip_started_ = Clock::now();
  is_on_trip_ = true;
  control_.flush(*untimed_peer_, [this, started = trip_started_] {
    if (started == trip_started_) end_trip(/*is_whole=*/true);
  });
  untimed_peer_.reset();
}

void SendQueue::end_trip(bool is_whole) {
  if (std::exchange(is_on_trip_, false)) network_.flight.time_trip(seconds_since(trip_started_), is_whole);
}

void SendQueue::add(const Outgoing& message, Latch& done) {
  if (message.bytes.empty()) return;
  done.add();
  timeline_.open_message(message.id);
  Peer& peer = peers_[message.peer];
  Entry& entry = peer.entries[message.id];
  entry.link = &link_of(peer);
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
  if (entry.link == nullptr) return;  // The message is yet to come.
  return_allowance(entry);
  queue_if_sendable(entry);
  end_if_sent(entry);
}

void SendQueue::withdraw(const MessageId& id) {
  for (auto& [rank, peer] : peers_) {
    auto next = peer.entries.lower_bound(id.first_of_round());
    for (; next != peer.entries.end() && next->first.first_of_round() == id.first_of_round();
         next = peer.entries.erase(next)) {
      Entry& entry = next->second;
      unqueue(entry);
      return_allowance(entry);
      if (entry.done == nullptr) continue;
      entry.done->count_down();
      timeline_.close_message(next->first);
    }
  }
}

void SendQueue::queue_if_sendable(Entry& entry) {
  const Outgoing& message = entry.message;
  const std::size_t size_bytes = message.bytes.size();
  if (entry.tag && (entry.may_be_shorter ? entry.granted_bytes < size_bytes : entry.granted_bytes != size_bytes)) {
    throw Error(fmt::format("rank {} expects a message of {} bytes, but it has {}", message.peer, entry.granted_bytes,
                            size_bytes));
  }
  if ((!entry.tag && !message.is_eager) || entry.sent_bytes == message.released_bytes) return;
  peers_[message.peer].sendable.try_emplace({message.priority, entry.sequence}, &entry);
  sendable_peers_.insert(message.peer);
}

void SendQueue::unqueue(Entry& entry) {
  Peer& peer = peers_[entry.message.peer];
  peer.sendable.erase({entry.message.priority, entry.sequence});
  if (peer.sendable.empty()) sendable_peers_.erase(entry.message.peer);
}

void SendQueue::return_allowance(Entry& entry) {
  entry.link->ungranted_bytes -= std::exchange(entry.ungranted_bytes, 0);
  entry.link->starved.erase(&entry);
}

void SendQueue::end_if_sent(Entry& entry) {
  if (entry.fragments_on_wire > 0 || entry.sent_bytes < entry.message.bytes.size()) return;
  if (Latch* const done = std::exchange(entry.done, nullptr)) {
    done->count_down();
    timeline_.close_message(entry.message.id);
  }
  if (!entry.awaits_grant()) peers_[entry.message.peer].entries.erase(MessageId(entry.message.id));
}

SendQueue::Peer* SendQueue::next_peer() {
  const auto order = [](const Peer& peer) {
    return std::tuple(peer.sendable.begin()->first.first, peer.unconfirmed_bytes, peer.last_turn);
  };
  Peer* best = nullptr;
  for (const int rank : sendable_peers_) {
    Peer& peer = peers_[rank];
    const Link& link = link_of(peer);
    // What a long link does not hold of its window would queue here, and delay the peer's confirmations.
    if (link.is_full() || (link.is_long() && wire_.backlog_bytes(rank) >= link.pacing.burst_bytes)) continue;
    if (best == nullptr || order(peer) < order(*best)) best = &peer;
  }
  return best;
}

std::size_t SendQueue::send_fragment(Peer& peer, Entry& entry) {
  const Outgoing& message = entry.message;
  const Link& link = link_of(peer);
  const ConstBytes fragment = message.bytes.subspan(
      entry.sent_bytes, std::min(link.pacing.fragment_bytes, message.released_bytes - entry.sent_bytes));
  entry.sent_bytes += fragment.size();
  timeline_.move_fragment(message.id, fragment.size());
  if (entry.sent_bytes == message.released_bytes) unqueue(entry);

  peer.last_turn = ++counter_;
  peer.burst_bytes += fragment.size();
  const Wire::Done confirmed = peer.burst_bytes >= link.pacing.burst_bytes ? end_burst(peer, fragment.size()) : nullptr;
  if (confirmed && &link == &network_) untimed_peer_ = message.peer;
  if (entry.tag) {
    send_granted(entry, *entry.tag, fragment, confirmed);
  } else {
    send_copy(entry, fragment, confirmed);
  }
  return fragment.size();
}

void SendQueue::send_copy(Entry& entry, ConstBytes fragment, const Wire::Done& confirmed) {
  const Outgoing& message = entry.message;
  const std::size_t ungranted_bytes = entry.awaits_grant() ? fragment.size() : 0;
  entry.ungranted_bytes += ungranted_bytes;
  entry.link->ungranted_bytes += ungranted_bytes;
  const EagerHeader header{message.id, message.bytes.size()};
  control_.add(message.peer, {eager_channel}, bytes_of_value(header), fragment);
  if (confirmed) control_.flush(message.peer, confirmed);
  end_if_sent(entry);
}

void SendQueue::send_granted(Entry& entry, int tag, ConstBytes fragment, const Wire::Done& confirmed) {
  // On a long link, a fragment that waited for the confirmation would keep its message from ending for a round trip.
  const bool asks_apart = confirmed && entry.link->is_long();
  const bool asks = confirmed && !asks_apart;
  control_.flush();
  ++entry.fragments_on_wire;
  wire_.send(entry.message.peer, tag, fragment, asks, [this, &entry, confirmed = asks ? confirmed : nullptr] {
    if (confirmed) confirmed();
    if (cancelled_) return;
    --entry.fragments_on_wire;
    end_if_sent(entry);
  });
  if (asks_apart) control_.flush(entry.message.peer, confirmed);
}

Wire::Done SendQueue::end_burst(Peer& peer, std::size_t fragment_bytes) {
  Link& link = link_of(peer);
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

std::size_t SendQueue::pump(std::size_t most_bytes) {
  for (Link* link : {&network_, &site_}) {
    if (link->starved.empty() || !link->has_allowance()) continue;
    for (Entry* entry : std::exchange(link->starved, {})) queue_if_sendable(*entry);
  }
  std::size_t sent_bytes = 0;
  for (Peer* peer = next_peer(); peer != nullptr && sent_bytes < most_bytes; peer = next_peer()) {
    Entry& entry = *peer->sendable.begin()->second;
    if (entry.awaits_grant() && !entry.link->has_allowance()) {
      unqueue(entry);
      entry.link->starved.insert(&entry);
    } else {
      sent_bytes += send_fragment(*peer, entry);
    }
  }
  return sent_bytes;
}

void SendQueue::add_busy_peers(Channel channel, std::set<int>& peers) const {
  for (const auto& [rank, peer] : peers_) {
    for (const auto& [id, entry] : peer.entries) {
      if (id.channel == channel && entry.done != nullptr) peers.insert(rank);
    }
  }
}

void SendQueue::cancel() {
  cancelled_ = true;
  sendable_peers_.clear();
  for (Link* link : {&network_, &site_, &memory_}) link->starved.clear();
  for (auto& [rank, peer] : peers_) {
    peer.sendable.clear();
    peer.entries.clear();
  }
}

}  // namespace poseidon

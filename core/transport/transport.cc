#include "core/transport/transport.h"

#include <algorithm>
#include <set>

namespace poseidon {
namespace {

/// Sizes the window until the link has been measured.
constexpr double gigabit_bytes_per_s = 125e6;

/// Through shared memory the receiver copies a fragment in one call, and adds it while it is still in its cache.
constexpr Pacing memory_pacing{
    .fragment_bytes = 512 * kibibyte, .burst_bytes = 512 * kibibyte, .window_bytes = 4 * mebibyte};

/// Sending and receiving take turns of so many bytes, which then stay in the cache.
constexpr std::size_t turn_bytes = 256 * kibibyte;

Pacing network_pacing(double bytes_per_s) {
  // A few of the scheduler's time slices, for which the progress thread may have to wait on a busy core.
  constexpr double window_s = 0.016;
  constexpr std::size_t bursts_per_window = 8;
  const auto window_bytes = std::clamp(static_cast<std::size_t>(bytes_per_s * window_s), 256 * kibibyte, 16 * mebibyte);
  return {.fragment_bytes = network_fragment_bytes,
          .burst_bytes = window_bytes / bursts_per_window,
          .window_bytes = window_bytes,
          .allowance_bytes = 2 * network_fragment_bytes};
}

struct Grant {
  std::uint64_t size_bytes;
  std::int32_t tag;
  std::int32_t is_sized;
  MessageId id;
};

}  // namespace

Transport::Transport(Wire& wire)
    : wire_(wire),
      control_(wire),
      send_queue_(wire, control_, timeline_, network_pacing(gigabit_bytes_per_s), memory_pacing),
      receive_queue_(wire, timeline_, [this](int peer, ConstBytes packet) { take_control(peer, packet); }) {
  listen(grant_channel, [this](int peer, ConstBytes payload) {
    for (ByteReader reader(payload); !reader.empty();) {
      const auto grant = reader.read<Grant>();
      send_queue_.grant(peer, grant.id, grant.tag, grant.size_bytes, grant.is_sized != 0);
    }
  });
  listen(eager_channel, [this](int peer, ConstBytes payload) { receive_queue_.take_eager(peer, payload); });
  listen(absence_channel, [this](int peer, ConstBytes payload) { roll_calls_.hear_of_absentee(peer, payload); });
  listen(link_rate_channel,
         [this](int /*peer*/, ConstBytes payload) { set_link_rate(ByteReader(payload).read<double>()); });
}

void Transport::attach(CompletionQueue& completion_queue) {
  completion_queue_ = &completion_queue;
  if (cancelled_) completion_queue.cancel();
}

void Transport::receive(Incoming message, Latch& done) {
  if (message.size_bytes == 0) return;
  const int peer = message.peer;
  Grant grant{.size_bytes = message.size_bytes, .tag = 0, .is_sized = message.is_sized ? 1 : 0, .id = message.id};
  const bool is_awaited = needs_grant(message.is_eager, message.is_sized, message.size_bytes);
  grant.tag = receive_queue_.add(std::move(message), done);
  if (is_awaited) write(unsent_grants_[peer], grant);
}

void Transport::send_control(int peer, const MessageId& id, ConstBytes payload) {
  ++control_messages_sent_;
  control_.add(peer, id, payload);
}

void Transport::receive_control(int peer, const MessageId& id, ByteString& payload, Latch& done) {
  if (auto early = unexpected_control_.extract({id, peer})) {
    payload = std::move(early.mapped());
    return;
  }
  done.add();
  expectations_[{id, peer}] = {&payload, &done};
}

void Transport::take_control(int peer, ConstBytes packet) {
  ControlPackets::unpack(packet, [&](const MessageId& id, ConstBytes payload) {
    if (const auto listener = listeners_.find(id.channel); listener != listeners_.end()) {
      listener->second(peer, payload);
    } else if (const auto expected = expectations_.extract({id, peer})) {
      expected.mapped().payload->assign(payload.begin(), payload.end());
      expected.mapped().done->count_down();
    } else {
      unexpected_control_[{id, peer}].assign(payload.begin(), payload.end());
    }
  });
}

bool Transport::run_and_send() {
  bool active = false;
  std::size_t turn_left_bytes = turn_bytes;
  // An eager message may end as soon as it is sent or added, and its task then goes on.
  for (bool again = true; again; active |= again) {
    again = !cancelled_ && executor_.run();
    again |= receive_queue_.deliver_held();
    for (const auto& [peer, grants] : std::exchange(unsent_grants_, {})) send_control(peer, {grant_channel}, grants);
    const std::size_t sent_bytes = send_queue_.pump(turn_left_bytes);
    turn_left_bytes -= std::min(sent_bytes, turn_left_bytes);
    again |= sent_bytes > 0;
    control_.flush();
  }
  has_more_to_send_ = turn_left_bytes == 0;
  return active;
}

Transport::Activity Transport::poll() {
  bool active = completion_queue_ != nullptr && !cancelled_ && completion_queue_->poll();
  active |= run_and_send();
  const std::uint64_t earlier_fragments = receive_queue_.fragments_taken();
  const bool was_busy = !executor_.idle();
  std::size_t taken_bytes = 0;
  bool may_have_more = true;
  while (taken_bytes < turn_bytes) {
    const std::optional<Wire::Packet> packet = wire_.probe();
    may_have_more = packet.has_value();
    if (!packet) break;
    receive_queue_.accept(*packet);
    if (packet->size_bytes > 4 * kibibyte && !receive_queue_.is_local(packet->peer)) {
      send_queue_.end_trip(/*is_whole=*/false);
    }
    taken_bytes += packet->size_bytes;
    // A peer would stand idle while this rank took the next packet: it awaits an answer, or copies with its own core.
    if (packet->tag == control_tag || receive_queue_.is_local(packet->peer)) active |= run_and_send();
    // The caller may be waiting for just this, and a probe that finds nothing takes long.
    if (was_busy && executor_.idle()) break;
  }
  wire_.complete();
  if (run_and_send()) {
    active = true;
    wire_.complete();  // Small packets have left at once, and nobody should be woken to find that out.
  }
  if (!cancelled_ && receive_queue_.due_network_bytes() == 0) send_queue_.start_trip();
  if (may_have_more || has_more_to_send_) return Activity::backlog;
  return active || receive_queue_.fragments_taken() > earlier_fragments ? Activity::some : Activity::none;
}

void Transport::set_link_rate(double bytes_per_s) {
  link_bytes_per_s_ = bytes_per_s;
  send_queue_.set_network_pacing(network_pacing(bytes_per_s), bytes_per_s);
}

void Transport::set_near(int peer, double bytes_per_s) { send_queue_.set_near(peer, network_pacing(bytes_per_s)); }

void Transport::send_link_rate(int peer) { send_control(peer, {link_rate_channel}, bytes_of_value(link_bytes_per_s_)); }

std::chrono::nanoseconds Transport::link_reserve() const {
  // Some of what is counted here has crossed already, so only a part of it is safe to sleep through.
  const std::size_t ahead_bytes =
      std::max(send_queue_.unconfirmed_network_bytes(), receive_queue_.due_network_bytes()) / 4;
  const auto safe_bytes = static_cast<double>(std::min(ahead_bytes, send_queue_.network_pacing().burst_bytes));
  return std::chrono::nanoseconds(static_cast<std::int64_t>(1e9 * safe_bytes / link_bytes_per_s_));
}

std::vector<int> Transport::expected_peers(Channel channel) const {
  std::vector<int> peers;
  for (auto entry = expectations_.lower_bound({{channel}, 0});
       entry != expectations_.end() && entry->first.first.channel == channel; ++entry) {
    if (std::ranges::find(peers, entry->first.second) == peers.end()) peers.push_back(entry->first.second);
  }
  return peers;
}

std::vector<int> Transport::busy_peers(Channel channel) const {
  std::set<int> peers;
  receive_queue_.add_busy_peers(channel, peers);
  send_queue_.add_busy_peers(channel, peers);
  return {peers.begin(), peers.end()};
}

void Transport::cancel() {
  cancelled_ = true;
  send_queue_.cancel();
  receive_queue_.cancel();
  expectations_.clear();
  executor_.wait_for_work_aside();
  if (completion_queue_ != nullptr) completion_queue_->cancel();
}

bool Transport::drained() const {
  return control_.empty() && wire_.drained() &&
         (completion_queue_ == nullptr || !cancelled_ || completion_queue_->has_stopped());
}

}  // namespace poseidon

#include "core/transport/transport.h"

#include <algorithm>
#include <memory>

namespace poseidon {
namespace {

/// Sizes the window until the link has been measured.
constexpr double gigabit_bytes_per_s = 125e6;

/// Through shared memory the receiver copies a fragment in one call, and adds it while it is still in its cache.
constexpr Pacing memory_pacing{
    .fragment_bytes = 512 * kibibyte, .burst_bytes = 512 * kibibyte, .window_bytes = 4 * mebibyte};

Pacing network_pacing(double bytes_per_s) {
  // Open MPI sends up to 64 KiB over TCP at once. A larger packet waits for an answer, behind the peer's own traffic.
  constexpr std::size_t eager_bytes = 60 * kibibyte;
  // A few of the scheduler's time slices, for which the progress thread may have to wait on a busy core.
  constexpr double window_s = 0.016;
  constexpr std::size_t bursts_per_window = 8;
  const auto window_bytes = std::clamp(static_cast<std::size_t>(bytes_per_s * window_s), 256 * kibibyte, 16 * mebibyte);
  return {.fragment_bytes = eager_bytes, .burst_bytes = window_bytes / bursts_per_window, .window_bytes = window_bytes};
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
      send_queue_(wire, timeline_, network_pacing(gigabit_bytes_per_s), memory_pacing),
      receive_queue_(wire, timeline_, [this](int peer, ConstBytes packet) { take_control(peer, packet); }) {
  listen(grant_channel, [this](int peer, ConstBytes payload) {
    const auto grant = ByteReader(payload).read<Grant>();
    send_queue_.grant(peer, grant.id, grant.tag, grant.size_bytes, grant.is_sized != 0);
  });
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
  grant.tag = receive_queue_.add(std::move(message), done);
  send_control(peer, {grant_channel}, bytes_of_value(grant));
}

void Transport::send_control(int peer, const MessageId& id, ConstBytes payload) {
  ByteString& packet = unsent_control_[peer];
  write(packet, id);
  write_bytes(packet, payload);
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
  for (ByteReader reader(packet); !reader.empty();) {
    const auto id = reader.read<MessageId>();
    const ConstBytes payload = reader.read_bytes();
    if (const auto listener = listeners_.find(id.channel); listener != listeners_.end()) {
      listener->second(peer, payload);
    } else if (const auto expected = expectations_.extract({id, peer})) {
      expected.mapped().payload->assign(payload.begin(), payload.end());
      expected.mapped().done->count_down();
      if (on_answer_) on_answer_(peer, id.channel);
    } else {
      unexpected_control_[{id, peer}].assign(payload.begin(), payload.end());
    }
  }
}

void Transport::flush_control() {
  for (auto& [peer, payloads] : std::exchange(unsent_control_, {})) {
    auto packet = std::make_shared<ByteString>(std::move(payloads));
    wire_.send(peer, control_tag, *packet, /*confirm=*/false, [packet] {});
  }
}

bool Transport::run_and_send() {
  const bool ran = !cancelled_ && executor_.run();
  flush_control();
  return send_queue_.pump() || ran;
}

Transport::Activity Transport::poll() {
  constexpr std::size_t turn_bytes = 256 * kibibyte;
  bool active = completion_queue_ != nullptr && !cancelled_ && completion_queue_->poll();
  active |= run_and_send();
  std::size_t taken_bytes = 0;
  while (taken_bytes < turn_bytes) {
    const std::optional<Wire::Packet> packet = wire_.probe();
    if (!packet) break;
    receive_queue_.accept(*packet);
    taken_bytes += packet->size_bytes;
    active |= packet->tag != control_tag;
    // A neighbour copies with its own core. It would stand idle while this rank took the next packet.
    if (receive_queue_.is_local(packet->peer)) active |= run_and_send();
  }
  wire_.complete();
  if (run_and_send()) {
    active = true;
    wire_.complete();  // Small packets have left at once, and nobody should be woken to find that out.
  }
  if (taken_bytes >= turn_bytes) return Activity::backlog;
  return active ? Activity::some : Activity::none;
}

void Transport::set_link_rate(double bytes_per_s) {
  link_bytes_per_s_ = bytes_per_s;
  send_queue_.set_network_pacing(network_pacing(bytes_per_s), bytes_per_s);
}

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
  std::vector<int> peers;
  for (int peer = 0; peer < size(); ++peer) {
    if (receive_queue_.has_message(peer, channel) || send_queue_.has_message(peer, channel)) peers.push_back(peer);
  }
  return peers;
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
  return unsent_control_.empty() && wire_.drained() &&
         (completion_queue_ == nullptr || !cancelled_ || completion_queue_->has_stopped());
}

}  // namespace poseidon

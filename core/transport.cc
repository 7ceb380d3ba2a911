#include "core/transport.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace poseidon {
namespace {

double tune(const char* name, double fallback) {
  const char* v = std::getenv(name);
  return v ? std::atof(v) : fallback;
}

/// Until the link has been measured.
constexpr double kGigabitBytesPerS = 125e6;

/// Through shared memory the receiver copies a fragment in one call, and adds it while it is still in its cache.
const std::size_t kMemFrag = static_cast<std::size_t>(tune("T_MFRAG", 256)) * kKiB;
const Pacing kMemoryPacing{.fragment_bytes = kMemFrag, .burst_bytes = kMemFrag, .window_bytes = static_cast<std::size_t>(tune("T_MWIN", 4096)) * kKiB};

Pacing network_pacing(double bytes_per_s) {
  // Open MPI sends up to 64 KiB over TCP at once. A larger packet waits for an answer, behind the peer's own traffic.
  const std::size_t kEagerBytes = static_cast<std::size_t>(tune("T_FRAG", 60)) * kKiB;
  // A few of the scheduler's time slices, for which the progress thread may have to wait on a busy core.
  const double kWindowS = tune("T_WIN", 12) * 1e-3;
  const auto window_bytes = std::clamp(static_cast<std::size_t>(bytes_per_s * kWindowS), 256 * kKiB, 16 * kMiB);
  return {.fragment_bytes = kEagerBytes, .burst_bytes = window_bytes / static_cast<std::size_t>(tune("T_BURSTS", 8)), .window_bytes = window_bytes};
}

struct Grant {
  std::uint64_t size_bytes;
  std::int64_t tag;
  MessageId id;
};

}  // namespace

Transport::Transport(Wire& wire)
    : wire_(wire),
      outbox_(wire, network_pacing(kGigabitBytesPerS), kMemoryPacing),
      inbox_(wire, [this](int peer, ConstBytes packet) { take_notes(peer, packet); }),
      link_bytes_per_s_(kGigabitBytesPerS) {
  listen(kGrantChannel, [this](int peer, ConstBytes note) {
    const auto grant = NoteReader(note).read<Grant>();
    outbox_.grant(peer, grant.id, static_cast<int>(grant.tag), grant.size_bytes);
  });
  listen(kLinkRateChannel, [this](int /*peer*/, ConstBytes note) { set_link_rate(NoteReader(note).read<double>()); });
}

void Transport::receive(Incoming message, Latch& done) {
  if (message.size_bytes == 0) return;
  const int peer = message.peer;
  Grant grant{.size_bytes = message.size_bytes, .tag = 0, .id = message.id};
  grant.tag = inbox_.add(std::move(message), done);
  post(peer, {kGrantChannel}, std::as_bytes(std::span(&grant, 1)));
}

void Transport::post(int peer, const MessageId& id, ConstBytes note) {
  Note& packet = unsent_notes_[peer];
  write(packet, id);
  write_bytes(packet, note);
}

void Transport::expect(int peer, const MessageId& id, Note& note, Latch& done) {
  if (auto early = early_notes_.extract({id, peer})) {
    note = std::move(early.mapped());
    return;
  }
  done.add();
  expectations_[{id, peer}] = {&note, &done};
}

void Transport::take_notes(int peer, ConstBytes packet) {
  for (NoteReader reader(packet); !reader.empty();) {
    const auto id = reader.read<MessageId>();
    const ConstBytes note = reader.read_bytes();
    if (const auto listener = listeners_.find(id.channel); listener != listeners_.end()) {
      listener->second(peer, note);
    } else if (const auto expected = expectations_.extract({id, peer})) {
      expected.mapped().note->assign(note.begin(), note.end());
      expected.mapped().done->count_down();
    } else {
      early_notes_[{id, peer}].assign(note.begin(), note.end());
    }
  }
}

void Transport::flush_notes() {
  for (auto& [peer, notes] : std::exchange(unsent_notes_, {})) {
    auto packet = std::make_shared<Note>(std::move(notes));
    wire_.send(peer, kNotesTag, *packet, /*confirm=*/false, [packet] {});
  }
}

Transport::Activity Transport::poll() {
  const auto run_and_send = [this] {
    const bool ran = !cancelled_ && executor_.run();
    flush_notes();
    return outbox_.pump() || ran;
  };
  bool active = run_and_send();
  const Inbox::Traffic traffic = inbox_.drain();
  wire_.complete();
  active |= run_and_send();
  if (traffic.more_may_wait) return Activity::backlog;
  return active || traffic.any_fragment ? Activity::some : Activity::none;
}

void Transport::set_link_rate(double bytes_per_s) {
  link_bytes_per_s_ = bytes_per_s;
  outbox_.set_network_pacing(network_pacing(bytes_per_s));
}

void Transport::send_link_rate(int peer) {
  post(peer, {kLinkRateChannel}, std::as_bytes(std::span(&link_bytes_per_s_, 1)));
}

std::chrono::nanoseconds Transport::link_reserve() const {
  if (!outbox_.network_busy()) return {};
  static const double part = tune("T_NAP", 0.33);
  const double burst_s = static_cast<double>(outbox_.network_pacing().burst_bytes) / link_bytes_per_s_ * part;
  return std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::duration<double>(burst_s));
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
    if (inbox_.has_message(peer, channel) || outbox_.has_message(peer, channel)) peers.push_back(peer);
  }
  return peers;
}

void Transport::cancel() {
  cancelled_ = true;
  outbox_.cancel();
  inbox_.cancel();
  expectations_.clear();
}

}  // namespace poseidon

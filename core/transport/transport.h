// Messages and notes between ranks; core/transport/message.h defines the words. Every scheme is written against this.
#pragma once

#include <chrono>
#include <functional>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "core/base/task.h"
#include "core/transport/completion_queue.h"
#include "core/transport/message.h"
#include "core/transport/receive_queue.h"
#include "core/transport/send_queue.h"
#include "core/transport/wire.h"

namespace poseidon {

/// Calls start things and count them on a latch; `poll` moves them along. One thread calls at a time.
class Transport {
 public:
  using Listener = std::function<void(int peer, ConstBytes note)>;

  enum class Activity : std::uint8_t {
    none,
    some,     ///< A task ran, or a fragment moved.
    backlog,  ///< More may be waiting: poll again at once.
  };

  explicit Transport(Wire& wire);

  [[nodiscard]] int rank() const { return wire_.rank(); }
  [[nodiscard]] int size() const { return wire_.size(); }
  Executor& executor() { return executor_; }
  Timeline& timeline() { return timeline_; }
  /// For tasks to borrow.
  BufferPool& spare_buffers() { return spare_buffers_; }

  /// It is polled, cancelled and drained with the wire.
  void attach(Peripheral& peripheral);
  [[nodiscard]] const Peripheral* peripheral() const { return peripheral_; }

  /// A message of no bytes is done at once, on both sides.
  void send(const Outgoing& message, Latch& done) { outbox_.add(message, done); }
  void release(int peer, const MessageId& id, std::size_t released_bytes) { outbox_.release(peer, id, released_bytes); }
  void receive(Incoming message, Latch& done);

  void post(int peer, const MessageId& id, ConstBytes note);
  void expect(int peer, const MessageId& id, Note& note, Latch& done);
  /// All the notes of the channel go to the listener, in place of `expect`.
  void listen(Channel channel, Listener listener) { listeners_[channel] = std::move(listener); }
  /// It is told of each note that comes after it has been expected.
  void watch_answers(std::function<void(int peer, Channel channel)> watcher) { on_answer_ = std::move(watcher); }

  Activity poll();

  /// Says that the peer is on this host. No message may be under way.
  void set_local(int peer) {
    outbox_.set_local(peer);
    inbox_.set_local(peer);
  }
  /// Sizes the window for the link that was measured.
  void set_link_rate(double bytes_per_s);
  /// The same on a peer that has measured nothing itself.
  void send_link_rate(int peer);
  /// For how long the link stays busy without another poll.
  [[nodiscard]] std::chrono::nanoseconds link_reserve() const;

  [[nodiscard]] std::uint64_t packets_from(int peer) const { return inbox_.packets_from(peer); }
  /// The peers from which a note is expected on the channel.
  [[nodiscard]] std::vector<int> expected_peers(Channel channel) const;
  /// The peers with which a message is under way on the channel.
  [[nodiscard]] std::vector<int> busy_peers(Channel channel) const;

  /// Gives up every message and task for good. Listeners and `post` go on working. The messages' memory is still in
  /// use until the transport is `drained`, or is never polled again.
  void cancel();
  [[nodiscard]] bool is_cancelled() const { return cancelled_; }
  [[nodiscard]] bool drained() const;

 private:
  struct Expectation {
    Note* note;
    Latch* done;
  };
  using NoteKey = std::pair<MessageId, int>;

  void take_notes(int peer, ConstBytes packet);
  void flush_notes();
  bool run_and_send();

  Wire& wire_;
  Timeline timeline_;
  Outbox outbox_;
  Inbox inbox_;
  /// Until it is measured, the link may be of any speed, so no time is safe to sleep through.
  double link_bytes_per_s_ = std::numeric_limits<double>::infinity();
  std::map<int, Note> unsent_notes_;
  std::map<NoteKey, Note> early_notes_;
  std::map<NoteKey, Expectation> expectations_;
  std::map<Channel, Listener> listeners_;
  std::function<void(int, Channel)> on_answer_;
  Peripheral* peripheral_ = nullptr;
  BufferPool spare_buffers_;
  bool cancelled_ = false;
  Executor executor_;
};

}  // namespace poseidon

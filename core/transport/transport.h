// Messages and control messages between ranks; core/transport/message.h defines the words. Every scheme uses these.
#pragma once

#include <chrono>
#include <functional>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "core/base/task.h"
#include "core/transport/completion_queue.h"
#include "core/transport/control_packets.h"
#include "core/transport/message.h"
#include "core/transport/receive_queue.h"
#include "core/transport/roll_calls.h"
#include "core/transport/send_queue.h"
#include "core/transport/wire.h"

namespace poseidon {

/// Calls start things and count them on a latch; `poll` moves them along. One thread calls at a time.
class Transport {
 public:
  using Listener = std::function<void(int peer, ConstBytes payload)>;

  enum class Activity : std::uint8_t {
    none,
    some,     ///< A task ran, or a fragment moved.
    backlog,  ///< More may be waiting: poll again at once.
  };

  explicit Transport(Wire& wire);

  [[nodiscard]] int rank() const { return wire_.rank(); }
  [[nodiscard]] int size() const { return wire_.size(); }
  Executor& executor() { return executor_; }
  RollCalls& roll_calls() { return roll_calls_; }
  Timeline& timeline() { return timeline_; }
  /// For tasks to borrow.
  BufferPool& spare_buffers() { return spare_buffers_; }

  /// It is polled, cancelled and drained with the wire.
  void attach(CompletionQueue& completion_queue);
  [[nodiscard]] const CompletionQueue* completion_queue() const { return completion_queue_; }

  /// A message of no bytes is done at once, on both sides.
  void send(const Outgoing& message, Latch& done) { send_queue_.add(message, done); }
  void release(int peer, const MessageId& id, std::size_t released_bytes) {
    send_queue_.release(peer, id, released_bytes);
  }
  void receive(Incoming message, Latch& done);
  /// Calls off the eager messages of the id's round. Every rank must call it, in place of receiving any.
  void call_off(const MessageId& id) {
    send_queue_.withdraw(id);
    receive_queue_.refuse(id);
  }

  void send_control(int peer, const MessageId& id, ConstBytes payload);
  void receive_control(int peer, const MessageId& id, ByteString& payload, Latch& done);
  /// All the control messages of the channel go to the listener, in place of `receive_control`.
  void listen(Channel channel, Listener listener) { listeners_[channel] = std::move(listener); }
  /// The grants that leave for a peer together count as one.
  [[nodiscard]] std::uint64_t control_messages_sent() const { return control_messages_sent_; }

  Activity poll();

  /// Says that the peer is on this host. No message may be under way.
  void set_local(int peer) {
    send_queue_.set_local(peer);
    receive_queue_.set_local(peer);
  }
  /// Says that the peer is on another host of this site, and how fast that is reached.
  void set_near(int peer, double bytes_per_s);
  /// Sizes the window for the link that was measured.
  void set_link_rate(double bytes_per_s);
  /// The same on a peer that has measured nothing itself.
  void send_link_rate(int peer);
  /// For how long the link stays busy without another poll.
  [[nodiscard]] std::chrono::nanoseconds link_reserve() const;

  /// See flight.h. An exchange that opens only a part of its messages at a time needs so many bytes more.
  [[nodiscard]] std::size_t flight_bytes() const { return send_queue_.network_flight_bytes(); }
  [[nodiscard]] LinkUse link_use() const { return send_queue_.network_use(); }
  [[nodiscard]] std::uint64_t packets_from(int peer) const { return receive_queue_.packets_from(peer); }
  /// The peers from which a control message is expected on the channel.
  [[nodiscard]] std::vector<int> expected_peers(Channel channel) const;
  /// The peers with which a message is under way on the channel.
  [[nodiscard]] std::vector<int> busy_peers(Channel channel) const;

  /// Gives up every message and task for good. Listeners and `send_control` go on working. The messages' memory is
  /// still in use until the transport is `drained`, or is never polled again.
  void cancel();
  [[nodiscard]] bool is_cancelled() const { return cancelled_; }
  [[nodiscard]] bool drained() const;

 private:
  struct Expectation {
    ByteString* payload;
    Latch* done;
  };
  using ControlKey = std::pair<MessageId, int>;

  void take_control(int peer, ConstBytes packet);
  bool run_and_send();

  Wire& wire_;
  Timeline timeline_;
  ControlPackets control_;
  SendQueue send_queue_;
  ReceiveQueue receive_queue_;
  /// Until it is measured, the link may be of any speed, so no time is safe to sleep through.
  double link_bytes_per_s_ = std::numeric_limits<double>::infinity();
  std::map<int, ByteString> unsent_grants_;
  std::uint64_t control_messages_sent_ = 0;
  std::map<ControlKey, ByteString> unexpected_control_;
  std::map<ControlKey, Expectation> expectations_;
  std::map<Channel, Listener> listeners_;
  RollCalls roll_calls_{*this};
  CompletionQueue* completion_queue_ = nullptr;
  BufferPool spare_buffers_;
  bool has_more_to_send_ = false;
  bool cancelled_ = false;
  Executor executor_;
};

}  // namespace poseidon

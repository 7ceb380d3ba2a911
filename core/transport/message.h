// The words of the transport.
//
// A *message* is a run of bytes of any size from one rank to another, known to both by its id. It leaves only after
// the receiver has sent a *grant*, so a peer that is not ready holds neither the link nor any memory. It crosses the
// wire in *fragments*, and may be *released* bit by bit, so a rank can pass on the start of what it is still receiving.
//
// An *eager* message does not wait for its grant. Its first fragments leave as copies, which the receiver holds until
// it is ready. A sender's *allowance* bounds those bytes, and each grant gives its message's part of that back. A small
// eager message has no grant at all.
//
// A *control message* is small too, and goes ahead of all fragments that are not yet on the wire.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>

#include "core/base/bytes.h"

namespace poseidon {

/// A line of talk, such as one bucket of one model. Every rank numbers the channels alike.
using Channel = std::uint64_t;

constexpr Channel grant_channel = 0;
constexpr Channel link_rate_channel = 1;
constexpr Channel liveness_channel = 2;
constexpr Channel reduce_channel = 3;
constexpr Channel join_channel = 4;
constexpr Channel collective_channel = 5;
constexpr Channel turn_channel = 6;
constexpr Channel store_channel = 7;
constexpr Channel ticket_channel = 8;
constexpr Channel clock_channel = 9;
constexpr Channel recorder_channel = 10;
constexpr Channel eager_channel = 11;
constexpr Channel absence_channel = 12;
constexpr Channel first_model_channel = 13;

struct MessageId {
  Channel channel = 0;
  std::uint64_t round = 0;  ///< Counts the channel's uses: for a bucket, the step.
  std::uint64_t part = 0;   ///< Tells a round's messages between two ranks apart.

  [[nodiscard]] MessageId plus(std::uint64_t parts) const { return {channel, round, part + parts}; }
  [[nodiscard]] MessageId first_of_round() const { return {channel, round}; }
  auto operator<=>(const MessageId&) const = default;
};

/// The tag of a packet of control messages, which may have none. Any other is one that the receiver has granted.
constexpr int control_tag = 0;

/// The lower one gets the link first.
using Priority = std::int64_t;

/// See sized_message.h.
constexpr std::size_t size_prefix_bytes = sizeof(std::uint64_t);

/// Open MPI sends up to 64 KiB over TCP at once. A larger packet waits for an answer, behind the peer's own traffic.
constexpr std::size_t network_fragment_bytes = 60 * kibibyte;

/// Both ends must come to the same answer, but of a sized message they know different sizes.
constexpr bool needs_grant(bool is_eager, bool is_sized, std::size_t size_bytes) {
  return !is_eager || is_sized || size_bytes > network_fragment_bytes;
}

/// What comes before a fragment that travels without a grant, as a control message on `eager_channel`.
struct EagerHeader {
  MessageId id;
  std::uint64_t size_bytes = 0;  ///< Of the whole message.
};

struct Outgoing {
  static constexpr std::size_t all_bytes = std::numeric_limits<std::size_t>::max();

  int peer = 0;
  MessageId id;
  ConstBytes bytes;
  Priority priority = 0;
  std::size_t released_bytes = all_bytes;
  bool is_sized = false;
  bool is_eager = false;
};

struct Incoming {
  int peer = 0;
  MessageId id;
  std::size_t size_bytes = 0;
  /// Where the message is stored. If null, each fragment lasts only for the call of `on_fragment`.
  std::byte* into = nullptr;
  /// Optional. Sees the fragments in order. They end on a multiple of 64 bytes, or where the sender released.
  std::function<void(std::size_t offset, ConstBytes fragment)> on_fragment = {};
  /// Whether it may be shorter than `size_bytes`. It then starts with the count of the bytes that follow.
  bool is_sized = false;
  bool is_eager = false;
};

/// Both ends must call a message so.
template <class Message>
Message eager(Message message) {
  message.is_eager = true;
  return message;
}

}  // namespace poseidon

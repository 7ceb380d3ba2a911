// What the runtime asks of the servers in asynchronous training.
//
// A *store* is one model's parameters, which the servers hold. A worker's *clock* counts its whole updates, in all
// stores together: with a clock for each, two workers could wait for each other. A worker that enters a collective
// *rests*: it holds nobody back, and starts a new *lap*. Leads count from a lap's start, at which all workers are
// level. A *ticket* is the number of a step in the whole job, from one of server 0's counters.
#pragma once

#include <poseidon/tensor.h>

#include <cstdint>
#include <optional>

#include "core/base/task.h"
#include "core/transport/message.h"

namespace poseidon {

enum class StoreAction : std::uint8_t {
  seed,    ///< The first values go to the servers.
  update,  ///< Changes go there, and fresh values replace them.
  fetch,   ///< Fresh values come.
  drop,    ///< The worker needs the store no more.
  tick,    ///< It has started to send all of an update.
  rest,
  leave,  ///< It holds nobody back until it next rests.
  claim,
};

struct Claim {
  std::uint64_t counter = 0;
  /// With a limit, there is no ticket once it is reached, or once the job stops.
  std::optional<std::int64_t> limit = {};
  bool stops = false;  ///< Whether this worker has been asked to stop.
};

struct Ticket {
  std::optional<std::int64_t> number;
  bool stops = false;  ///< Whether any worker has.
};

/// A server's control message on `store_channel`, to a worker that has to wait.
struct StoreStatus {
  /// The worker that holds it back. -1 tells one that rests that the others still train.
  int straggler = -1;
};

/// A worker's line to the servers. All calls belong to whoever is making progress.
class StoreClient {
 public:
  virtual ~StoreClient() = default;

  /// `id` has the store's channel, and a round that is new for each of the tensor's exchanges. `number` names the
  /// tensor, and is its priority. An update's `clock` counts that update.
  virtual Task exchange(StoreAction action, MessageId id, std::int64_t clock, std::size_t number, Tensor values) = 0;
  virtual Task claim(Claim claim, Ticket& ticket) = 0;
  /// For the actions that need no answer.
  virtual void announce(StoreAction action, std::int64_t clock, Channel store) = 0;
};

}  // namespace poseidon

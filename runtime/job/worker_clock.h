// This worker's part in asynchronous training, across its stores. core/scheme/store_client.h defines the words.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "core/scheme/store_client.h"
#include "runtime/progress/engine.h"

namespace poseidon {

class Job;

class WorkerClock {
 public:
  explicit WorkerClock(Job& job);

  StoreClient& client() { return *client_; }
  [[nodiscard]] std::int64_t now() const { return clock_; }

  void tick();
  void rest();
  void leave() { announce(StoreAction::leave); }
  /// Without a store, the worker holds nobody back. A new one counts from the next collective.
  void open_store() { ++open_stores_; }
  void close_store();
  void drop(Channel store) { announce(StoreAction::drop, store); }

  /// See `Claim`. Workers that name the same counter get different numbers, from 0.
  std::optional<std::int64_t> claim(std::uint64_t counter, std::optional<std::int64_t> limit);

  /// For a wait on the servers.
  [[nodiscard]] Awaited awaited(Channel channel, std::string what) const;

 private:
  void announce(StoreAction action, Channel store = 0);

  Job& job_;
  std::unique_ptr<StoreClient> client_;
  std::atomic<std::int64_t> clock_ = 0;
  std::atomic<int> open_stores_ = 0;
  std::optional<int> straggler_;  ///< The rank that a server has last said this worker waits for.
};

}  // namespace poseidon

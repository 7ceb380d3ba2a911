// The inside of a `Store`. It keeps a copy of the weights as they were last pulled. A push replaces the copy with the
// weights' change, which goes to the servers, and the servers' answer replaces the change with fresh weights.
#pragma once

#include <poseidon/model.h>
#include <poseidon/store.h>

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "core/scheme/cost.h"
#include "core/scheme/store_client.h"
#include "runtime/job/collectives.h"

namespace poseidon {

class __attribute__((visibility("hidden"))) Store::State {
 public:
  /// A collective.
  State(std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives, const std::vector<Parameter>& parameters,
        std::span<const Layer> layers, std::int64_t first_step);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  void push(std::size_t index, const ConstTensor& weights);
  void pull(std::size_t index, const Tensor& weights);
  std::optional<std::int64_t> claim_step(std::int64_t last);
  std::int64_t finish();
  std::uint64_t bytes_sent(std::size_t index) { return member_at(index).bytes_sent; }

 private:
  /// Parameters that travel together. The 16-bit types are kept, and added, in float32.
  struct Group {
    Buffer memory;
    Tensor values;
    std::size_t members = 0;
    std::size_t pushed = 0;
    std::atomic<bool> travelling = false;
  };

  struct Member {
    Layer layer;
    std::size_t group = 0;
    Tensor copy = {};
    bool is_pushed = false;
    bool awaits_pull = false;
    std::uint64_t bytes_sent = 0;
    LayerId id = no_layer;
  };

  void lay_out(std::span<const Layer> layers);
  Member& member_at(std::size_t index);
  Member& checked(std::size_t index, const ConstTensor& weights);
  void check_step_is_whole(std::string_view call) const;
  void start(StoreAction action, std::size_t group, std::int64_t clock);
  void exchange_all(StoreAction action, std::string_view what);
  void wait_for_all(std::string_view what);
  void wait_for(const Group& group, std::string_view what, LayerId layer = no_layer);

  std::shared_ptr<Job> job_;
  std::shared_ptr<Collectives> collectives_;
  Channel channel_;
  WorkerClock& clock_;
  std::deque<Group> groups_;
  std::vector<Member> members_;

  std::int64_t first_step_;
  std::int64_t claimed_steps_ = 0;
  std::uint64_t round_ = 0;
  std::size_t pushes_in_step_ = 0;
};

}  // namespace poseidon

// A request comes only after the roll call, when every worker has the tensor ready. So the server alone chooses which
// blocks travel, and any choice completes: it takes the most urgent, as many as its limits allow.
#include <map>

#include "core/scheme/block_sum.h"
#include "ps/ps.h"
#include "ps/relays.h"
#include "ps/requests.h"

namespace poseidon {
namespace {

class Server {
 public:
  Server(const Communicator& workers, const Config& config) : workers_(workers), config_(config) {}

  void take(ReduceRequest request) {
    const Priority priority = request.round.priority;
    const Shard shard = request.shard(config_);
    if (groups_.empty()) groups_ = form_host_groups(workers_, request.pooled);
    waiting_.emplace(priority, Pending{std::make_shared<const ReduceRequest>(std::move(request)), shard});
    admit();
  }

 private:
  struct Pending {
    std::shared_ptr<const ReduceRequest> request;
    Shard shard;
    std::size_t next_block = 0;
  };

  /// A block's result starts back while its end is still coming in, so it counts against both limits from the start.
  void admit() {
    while (!waiting_.empty()) {
      Pending& pending = waiting_.begin()->second;
      const auto more = static_cast<int>(blocks_in_flight(workers_.transport(), *pending.request, config_));
      if (pushing_ >= config_.num_push_threads + more || pulling_ >= config_.num_pull_threads + more) return;
      const std::size_t index = pending.next_block++;
      ++pushing_;
      ++pulling_;
      workers_.transport().executor().spawn(serve(pending.request, index, pending.shard.block(index)));
      if (pending.next_block == pending.shard.block_count()) waiting_.erase(waiting_.begin());
    }
  }

  Task serve(std::shared_ptr<const ReduceRequest> request, std::size_t index, Range values) {
    OwnedBlock block{request->round.id.plus(index), request->dtype, values.size() * size_of(request->dtype)};
    block.on_summed = [this] {
      --pushing_;
      admit();
    };
    Round round{block.id, request->round.priority, {}, request->round.divisor};
    std::vector<int> relays;
    for (const HostGroup& group : groups_) {
      relays.push_back(workers_.peer(relay_of(group, request->first_turn + index)));
      round.weights.push_back(weight_of(group, request->round.weights));
    }
    Task sum = sum_block(workers_.transport(), relays, round, std::move(block), workers_.transport().spare_buffers());
    co_await sum;
    --pulling_;
    admit();
  }

  const Communicator& workers_;
  const Config& config_;
  std::vector<HostGroup> groups_;
  std::multimap<Priority, Pending> waiting_;
  int pushing_ = 0;
  int pulling_ = 0;
};

}  // namespace

void start_server(const Communicator& workers, const Config& config) {
  workers.transport().listen(reduce_channel,
                             [server = std::make_shared<Server>(workers, config)](int /*peer*/, ConstBytes payload) {
                               server->take(deserialize<ReduceRequest>(payload));
                             });
}

}  // namespace poseidon

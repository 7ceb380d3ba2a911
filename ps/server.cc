// An order comes only after the roll call, when every worker has the tensor ready. So the server alone chooses which
// blocks travel, and any choice completes: it takes the most urgent, as many as its limits allow.
#include <map>

#include "core/scheme/block_sum.h"
#include "ps/ps.h"
#include "ps/reduce_request.h"
#include "ps/relays.h"

namespace poseidon {
namespace {

class Server {
 public:
  Server(const Communicator& workers, const Config& config) : workers_(workers), config_(config) {}

  void take(Order order) {
    const Priority priority = order.round.priority;
    const Shard shard = order.shard(config_);
    if (parties_.empty()) parties_ = form_parties(workers_, order.pooled);
    waiting_.emplace(priority, Job{std::make_shared<const Order>(std::move(order)), shard});
    admit();
  }

 private:
  struct Job {
    std::shared_ptr<const Order> order;
    Shard shard;
    std::size_t next_block = 0;
  };

  /// A block's result starts back while its end is still coming in, so it counts against both limits from the start.
  void admit() {
    while (!waiting_.empty() && pushing_ < config_.num_push_threads && pulling_ < config_.num_pull_threads) {
      Job& job = waiting_.begin()->second;
      const std::size_t index = job.next_block++;
      ++pushing_;
      ++pulling_;
      workers_.transport().executor().spawn(serve(job.order, index, job.shard.block(index)));
      if (job.next_block == job.shard.block_count()) waiting_.erase(waiting_.begin());
    }
  }

  Task serve(std::shared_ptr<const Order> order, std::size_t index, Range values) {
    OwnedBlock block{order->round.id.plus(index), order->dtype, values.size() * size_of(order->dtype)};
    block.on_summed = [this] {
      --pushing_;
      admit();
    };
    Round round{block.id, order->round.priority, {}, order->round.divisor};
    std::vector<int> relays;
    for (const Party& party : parties_) {
      relays.push_back(workers_.peer(relay_of(party, order->first_turn + index)));
      round.weights.push_back(weight_of(party, order->round.weights));
    }
    Task sum = sum_block(workers_.transport(), relays, round, std::move(block), workers_.transport().spare_buffers());
    co_await sum;
    --pulling_;
    admit();
  }

  const Communicator& workers_;
  const Config& config_;
  std::vector<Party> parties_;
  std::multimap<Priority, Job> waiting_;
  int pushing_ = 0;
  int pulling_ = 0;
};

}  // namespace

void start_server(const Communicator& workers, const Config& config) {
  workers.transport().listen(order_channel, [server = std::make_shared<Server>(workers, config)](
                                                int /*peer*/, ConstBytes note) { server->take(decode_order(note)); });
}

}  // namespace poseidon

// The scheme `ps`, on a worker: blocks go to the servers that own them, and their mean comes back.
#include <algorithm>

#include "core/device/device.h"
#include "core/scheme/block_sum.h"
#include "core/scheme/shard_shares.h"
#include "ps/ps.h"
#include "ps/relays.h"
#include "ps/requests.h"
#include "ps/shard_map.h"

namespace poseidon {
namespace {

class PsScheme final : public Scheme {
 public:
  explicit PsScheme(const SchemeContext& context)
      : workers_(context.workers),
        servers_(context.servers),
        config_(context.config),
        device_(context.device),
        pooled_(pools_workers({workers_.hosts(), servers_.hosts()})),
        shares_(shard_shares({workers_.hosts(), servers_.hosts()})) {
    for (HostGroup& group : form_host_groups(workers_, pooled_)) {
      if (std::ranges::count(group, workers_.me()) > 0) group_ = std::move(group);
    }
    for (const int worker : group_) group_ranks_.push_back(workers_.peer(worker));
  }

  void stage(const Gradient& gradient) override { values_ = gradient.buffer; }

  Task exchange(const Round& round) override {
    if (!round.anyone_contributes()) co_return;
    const std::vector<Range> ranges = shard_ranges(values_.count(), shares_);
    std::vector<std::size_t> next_blocks(ranges.size());
    Latch done;
    for (int server = 0; server < servers_.size(); ++server) {
      // A relay's sum must not be rounded to 16 bits.
      ReduceRequest request{round, pooled_ ? sum_type(values_.dtype) : values_.dtype, ranges[server], pooled_,
                            round.id.channel + server};
      request.round.id = round.id.plus(static_cast<std::uint64_t>(server) << 32);
      const std::size_t blocks = request.shard(config_).block_count();
      if (blocks > 0 && server % workers_.size() == workers_.me()) {
        workers_.transport().send_control(servers_.peer(server), {reduce_channel}, serialize(request));
      }
      // The server decides which blocks travel. This side only has to offer as many as it may ask for. On a GPU the
      // lanes are the pipeline too: while one's block travels, the others' are copied.
      const std::size_t lanes = config_.num_pull_threads + blocks_in_flight(workers_.transport(), request, config_);
      for (std::size_t lane = 0; lane < std::min(blocks, lanes); ++lane) {
        workers_.transport().executor().spawn(offer_blocks(request, servers_.peer(server), next_blocks[server]), done);
      }
    }
    co_await done;
  }

 private:
  [[nodiscard]] bool contributes(const ReduceRequest& request) const {
    return request.round.weights[workers_.me()] != 0;
  }

  Task offer_blocks(ReduceRequest request, int server, std::size_t& next_block) {
    const Shard shard = request.shard(config_);
    while (next_block < shard.block_count()) {
      const std::size_t index = next_block++;
      const auto offer = [&](Bytes block) {
        return request.dtype == values_.dtype ? average_block(request, server, index, block)
                                              : widen(request, server, index, block);
      };
      const Access access = contributes(request) ? Access::update : Access::write;
      Task loan = device_.on_host(bytes_of(values_, shard.block(index)), access, offer);
      co_await loan;
    }
  }

  Task widen(const ReduceRequest& request, int server, std::size_t index, Bytes block) {
    const std::size_t count = block.size() / size_of(values_.dtype);
    Buffer buffer = workers_.transport().spare_buffers().take(count * size_of(request.dtype));
    const Bytes wide = buffer.bytes().first(count * size_of(request.dtype));
    if (contributes(request)) convert(values_.dtype, block.data(), request.dtype, wide.data(), count);
    co_await average_block(request, server, index, wide);
    convert(request.dtype, wide.data(), values_.dtype, block.data(), count);
    workers_.transport().spare_buffers().give_back(std::move(buffer));
  }

  /// Replaces this worker's values with the mean.
  Task average_block(const ReduceRequest& request, int server, std::size_t index, Bytes block) {
    Transport& transport = workers_.transport();
    const MessageId id = request.round.id.plus(index);
    const int relay = relay_of(group_, request.first_turn + index);
    if (group_.size() == 1 || relay != workers_.me()) {
      Latch done;
      const int peer = group_.size() == 1 ? server : workers_.peer(relay);
      exchange_block(transport, peer, id, request.round.priority, block, contributes(request), done);
      bytes_sent_ += contributes(request) ? block.size() : 0;
      co_await done;
      co_return;
    }
    Round local{id, request.round.priority, {}};
    for (const int worker : group_) local.weights.push_back(request.round.weights[worker]);
    bytes_sent_ += block.size() * (group_.size() - (local.anyone_contributes() ? 0 : 1));
    Task sum = sum_block(transport, group_ranks_, local, {id, request.dtype, block.size(), block.data(), server},
                         transport.spare_buffers());
    co_await sum;
  }

  const Communicator& workers_;
  const Communicator& servers_;
  const Config& config_;
  Device& device_;
  bool pooled_;
  std::vector<double> shares_;
  HostGroup group_;
  std::vector<int> group_ranks_;
  Tensor values_;
};

Cost estimate_ps(const Layer& layer, const CostModel& costs) {
  // The request, the grant, the block and its result. A server that was idle also has to wake.
  constexpr double server_trips = 5;
  const bool pooled = costs.group_size > 1;
  const double bytes = layer.size_bytes() * (pooled && is_half(layer.weights.dtype) ? 2 : 1);
  const double link_s = bytes / costs.host.link_bytes_per_s;
  const double copy_s = costs.gpu ? layer.size_bytes() / costs.gpu->copy_bytes_per_s : 0;
  // A server beside a worker takes that host's time: it reads every worker's copy, and copies to and from its own.
  const double passes = costs.nearby_share * (costs.workers / costs.group_size + 2) + (pooled ? 2 : 0);
  const double trips = costs.roll_call_trips() + server_trips;
  return {.worker_link_s = std::max(costs.server_loads.worker_hosts * link_s, copy_s),
          .server_link_s = costs.server_loads.server_hosts * link_s,
          .product_s = costs.rebuild_s(layer, layer.most_rows),
          .adding_s = passes * bytes / costs.host.add_bytes_per_s,
          .latency_s = trips * std::max(costs.host.latency_s, costs.rates.latency_s),
          .bytes_sent = bytes * (2 - 1 / costs.group_size),
          .memory_bytes = costs.fused_bytes(layer)};
}

std::string_view obstacle_to_ps(const Layer& /*layer*/, const CostModel& costs, const Config& /*config*/,
                                Budget /*budget*/) {
  return costs.sites > 1 ? "servers would cross the slow link more often" : "";
}

void start_servers(const Communicator& workers, const Config& config) {
  start_server(workers, config);
  start_store_server(workers, config);
}

}  // namespace

extern const SchemeType ps_scheme{.name = "ps",
                                  .make = make_scheme<PsScheme>,
                                  .estimate = estimate_ps,
                                  .obstacle = obstacle_to_ps,
                                  .serve = start_servers,
                                  .make_store_client = make_ps_store};

}  // namespace poseidon

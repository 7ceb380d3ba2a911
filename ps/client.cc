#include <algorithm>

#include "core/block_sum.h"
#include "core/factors.h"
#include "core/shard_shares.h"
#include "ps/order.h"
#include "ps/ps.h"
#include "ps/shard_map.h"

namespace poseidon {
namespace {

class PsScheme final : public Scheme {
 public:
  PsScheme(const Communicator& workers, const Communicator& servers, const Config& config, FactorKind kind)
      : workers_(workers),
        servers_(servers),
        config_(config),
        kind_(kind),
        shares_(shard_shares({workers.hosts(), servers.hosts()})) {}

  Note stage(const Gradient& gradient) override {
    make_dense(kind_, gradient);
    values_ = gradient.buffer;
    return {};
  }

  Task exchange(const Round& round) override {
    if (!round.anyone_contributes()) co_return;
    const std::vector<Range> ranges = shard_ranges(values_.count(), shares_);
    std::vector<std::size_t> next_blocks(ranges.size());
    Latch done;
    for (int server = 0; server < servers_.size(); ++server) {
      const Shard shard(ranges[server], size_of(values_.dtype), config_.block_size);
      if (shard.block_count() == 0) continue;
      if (server % workers_.size() == workers_.me()) {
        workers_.transport().post(servers_.peer(server), {order_channel},
                                  encode({round, values_.dtype, shard.values()}));
      }
      // The server decides which blocks travel. This side only has to offer as many as it may ask for.
      const std::size_t lanes = std::min<std::size_t>(shard.block_count(), config_.num_pull_threads);
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        workers_.transport().executor().spawn(offer_blocks(round, server, shard, next_blocks[server]), done);
      }
    }
    co_await done;
  }

  [[nodiscard]] std::uint64_t bytes_sent() const override { return bytes_sent_; }

 private:
  Task offer_blocks(const Round& round, int server, Shard shard, std::size_t& next_block) {
    const bool contributes = round.weights[workers_.me()] != 0;
    while (next_block < shard.block_count()) {
      const std::size_t index = next_block++;
      const Bytes block = bytes_of(values_, shard.block(index));
      Latch done;
      exchange_block(workers_.transport(), servers_.peer(server), round.id.plus(index), round.priority, block,
                     contributes, done);
      bytes_sent_ += contributes ? block.size() : 0;
      co_await done;
    }
  }

  const Communicator& workers_;
  const Communicator& servers_;
  const Config& config_;
  FactorKind kind_;
  std::vector<double> shares_;
  Tensor values_;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace

std::unique_ptr<Scheme> make_ps_scheme(const Communicator& workers, const Communicator& servers, const Config& config,
                                       FactorKind kind) {
  return std::make_unique<PsScheme>(workers, servers, config, kind);
}

}  // namespace poseidon

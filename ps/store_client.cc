#include "core/scheme/block_sum.h"
#include "core/scheme/shard_shares.h"
#include "ps/ps.h"
#include "ps/requests.h"

namespace poseidon {
namespace {

class ShardedStore final : public StoreClient {
 public:
  ShardedStore(const Communicator& workers, const Communicator& servers, const Config& config)
      : servers_(servers),
        transport_(servers.transport()),
        config_(config),
        shares_(shard_shares({workers.hosts(), servers.hosts()})) {}

  Task exchange(StoreAction action, MessageId id, std::int64_t clock, std::size_t number, Tensor values) override {
    const std::vector<Range> ranges = shard_ranges(values.count(), shares_);
    const MessageId first = id.plus(number << 40);
    const auto priority = static_cast<Priority>(number);
    ByteString receipt;
    Latch done;
    for (int server = 0; server < servers_.size(); ++server) {
      if (ranges[server].size() == 0) continue;
      const int peer = servers_.peer(server);
      const StoreRequest request{action, first, clock, values.dtype, ranges[server], priority};
      transport_.send_control(peer, {store_channel}, bytes_of_value(request));
      const Shard shard = request.shard(config_);
      for (std::size_t index = 0; index < shard.block_count(); ++index) {
        const Bytes block = bytes_of(values, shard.block(index));
        if (action == StoreAction::seed) {
          transport_.send({peer, first.plus(index), block, priority}, done);
          transport_.receive_control(peer, first.plus(index), receipt, done);
        } else {
          exchange_block(transport_, peer, first.plus(index), priority, block, action == StoreAction::update, done);
        }
      }
    }
    co_await done;
  }

  Task claim(Claim claim, Ticket& ticket) override {
    const StoreRequest request{.action = StoreAction::claim, .id = {ticket_channel, claims_++}, .claim = claim};
    transport_.send_control(servers_.peer(0), {store_channel}, bytes_of_value(request));
    ByteString answer;
    Latch done;
    transport_.receive_control(servers_.peer(0), request.id, answer, done);
    co_await done;
    ticket = ByteReader(answer).read<Ticket>();
  }

  void announce(StoreAction action, std::int64_t clock, Channel store) override {
    const StoreRequest request{action, {store}, clock};
    for (const int peer : servers_.peers()) transport_.send_control(peer, {store_channel}, bytes_of_value(request));
  }

 private:
  const Communicator& servers_;
  Transport& transport_;
  const Config& config_;
  std::uint64_t claims_ = 0;
  std::vector<double> shares_;
};

}  // namespace

std::unique_ptr<StoreClient> make_ps_store(const SchemeContext& context) {
  return std::make_unique<ShardedStore>(context.workers, context.servers, context.config);
}

}  // namespace poseidon

// A server's part of the stores; core/scheme/store_client.h defines the words. An update is added as it comes, whoever
// leads. Only the fresh values wait, for the workers that lag too far behind.
#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "core/base/clock.h"
#include "ps/ps.h"
#include "ps/requests.h"

namespace poseidon {
namespace {

class StoreServer {
 public:
  StoreServer(const Communicator& workers, const Config& config)
      : workers_(workers), transport_(workers.transport()), config_(config), clients_(workers.size()) {}

  void take(int worker, const StoreRequest& request) {
    Client& client = clients_[worker];
    client.step = std::max(client.step, request.clock);
    switch (request.action) {
      case StoreAction::seed:
      case StoreAction::update:
      case StoreAction::fetch:
        return exchange(worker, request);
      case StoreAction::claim:
        return give_ticket(worker, request);
      case StoreAction::drop:
        if (++stores_[request.id.channel].drops == workers_.size()) stores_.erase(request.id.channel);
        return;
      case StoreAction::tick:
        client.sent = request.clock;
        tell_those_who_rest(client);
        break;
      case StoreAction::rest:
      case StoreAction::leave:
        client.has_left = request.action == StoreAction::leave;
        client.lap += client.has_left ? 0 : 1;
        client.lap_start = request.clock;
    }
    advance(worker);
  }

 private:
  struct Stored {
    std::map<std::uint64_t, Buffer> blocks;
    int drops = 0;
  };

  struct Client {
    std::int64_t lap = 0;
    bool has_left = false;
    // Its clock: at the lap's start, with the update that it is sending, at its last tick, and as far as it is added.
    std::int64_t lap_start = 0;
    std::int64_t step = 0;
    std::int64_t sent = 0;
    std::int64_t added = 0;
    int receiving = 0;
    int sending = 0;
    std::set<std::pair<Priority, MessageId>> due;
    int told_straggler = -1;

    [[nodiscard]] bool is_beyond(const Client& other) const { return lap + (has_left ? 1 : 0) > other.lap; }
  };

  Bytes block_of(const MessageId& id) { return stores_.at(id.channel).blocks.at(id.part).bytes(); }

  void exchange(int worker, const StoreRequest& request) {
    const Shard shard = request.shard(config_);
    for (std::size_t index = 0; index < shard.block_count(); ++index) {
      const MessageId id = request.id.plus(index);
      if (request.action == StoreAction::seed) {
        stores_[id.channel].blocks[id.part].resize(shard.block(index).size() * size_of(request.dtype));
        transport_.executor().spawn(seed(worker, id));
      } else if (request.action == StoreAction::update) {
        ++clients_[worker].receiving;
        transport_.executor().spawn(add(worker, id, request.dtype, request.priority));
      } else {
        clients_[worker].due.emplace(request.priority, id);
      }
    }
    answer(worker);
  }

  void give_ticket(int worker, const StoreRequest& request) {
    const Claim& claim = request.claim;
    stops_ |= claim.stops;
    std::int64_t& counter = counters_[claim.counter];
    Ticket ticket{std::nullopt, stops_};
    if (!claim.limit || (counter < *claim.limit && !stops_)) ticket.number = counter++;
    transport_.send_control(workers_.peer(worker), request.id, bytes_of_value(ticket));
  }

  void tell_those_who_rest(const Client& trainer) {
    if (seconds_since(last_news_) < std::min(config_.stall_timeout_s / 4, 1.0)) return;
    last_news_ = Clock::now();
    for (int worker = 0; worker < workers_.size(); ++worker) {
      if (clients_[worker].is_beyond(trainer)) tell(worker, {});
    }
  }

  void tell(int worker, const StoreStatus& news) {
    transport_.send_control(workers_.peer(worker), {store_channel}, bytes_of_value(news));
  }

  Task seed(int worker, MessageId id) {
    Latch done;
    transport_.receive({workers_.peer(worker), id, block_of(id).size(), block_of(id).data()}, done);
    co_await done;
    transport_.send_control(workers_.peer(worker), id, {});
  }

  Task add(int worker, MessageId id, DType dtype, Priority priority) {
    const Bytes values = block_of(id);
    const auto on_fragment = [&](std::size_t offset, ConstBytes fragment) {
      add_scaled(dtype, fragment.data(), dtype, values.data() + offset, fragment.size() / size_of(dtype),
                 1.0 / workers_.size());
    };
    Latch done;
    transport_.receive({workers_.peer(worker), id, values.size(), nullptr, on_fragment}, done);
    co_await done;
    clients_[worker].due.emplace(priority, id);
    if (--clients_[worker].receiving == 0) {
      advance(worker);
    } else {
      answer(worker);
    }
  }

  void advance(int worker) {
    if (Client& client = clients_[worker]; client.receiving == 0) client.added = client.sent;
    for (int other = 0; other < workers_.size(); ++other) answer(other);
  }

  /// A worker whose updates this one must see before it goes on, or -1.
  [[nodiscard]] int straggler_of(int worker) const {
    const Client& me = clients_[worker];
    const std::int64_t steps = me.step - me.lap_start;
    const std::int64_t needed = steps - std::min(steps, config_.staleness.value_or(steps));
    for (int other = 0; other < workers_.size() && !me.has_left; ++other) {
      const Client& it = clients_[other];
      if (other == worker) continue;
      if (it.is_beyond(me) ? it.added < it.lap_start : it.lap < me.lap || it.added < it.lap_start + needed)
        return other;
    }
    return -1;
  }

  void answer(int worker) {
    Client& client = clients_[worker];
    if (client.due.empty() || client.sending == config_.num_pull_threads) return;
    const int straggler = straggler_of(worker);
    if (std::exchange(client.told_straggler, straggler) != straggler && straggler >= 0) tell(worker, {straggler});
    while (straggler < 0 && !client.due.empty() && client.sending < config_.num_pull_threads) {
      const auto [priority, id] = client.due.extract(client.due.begin()).value();
      ++client.sending;
      transport_.executor().spawn(send(worker, id, priority));
    }
  }

  /// A copy travels, since other workers' updates go on being added.
  Task send(int worker, MessageId id, Priority priority) {
    const Bytes values = block_of(id);
    Buffer copy = transport_.spare_buffers().take(values.size());
    std::memcpy(copy.bytes().data(), values.data(), values.size());
    Latch done;
    transport_.send({workers_.peer(worker), id, copy.bytes().first(values.size()), priority}, done);
    co_await done;
    transport_.spare_buffers().give_back(std::move(copy));
    --clients_[worker].sending;
    answer(worker);
  }

  const Communicator& workers_;
  Transport& transport_;
  const Config& config_;
  std::vector<Client> clients_;
  std::map<Channel, Stored> stores_;
  std::map<std::uint64_t, std::int64_t> counters_;
  bool stops_ = false;
  Clock::time_point last_news_;
};

}  // namespace

void start_store_server(const Communicator& workers, const Config& config) {
  const auto server = std::make_shared<StoreServer>(workers, config);
  workers.transport().listen(store_channel, [&workers, server](int peer, ConstBytes payload) {
    if (workers.transport().is_cancelled()) return;
    const auto worker = static_cast<int>(std::ranges::find(workers.peers(), peer) - workers.peers().begin());
    server->take(worker, ByteReader(payload).read<StoreRequest>());
  });
}

}  // namespace poseidon

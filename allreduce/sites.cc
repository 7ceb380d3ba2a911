// The values are cut into blocks, and the workers of each site take turns as a block's *relay*. It adds up its site's
// values, gets the mean of all sites together with their relays, and hands that round. So only sums cross the slow
// link. The *lanes* take the blocks in turn, so that all links have work while one block waits.
#include <algorithm>
#include <array>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

class SiteAllreduce {
 public:
  SiteAllreduce(const Communicator& workers, const Round& round, Tensor values, const AmongRelays& among_relays,
                std::uint64_t& bytes_sent)
      : workers_(workers),
        round_(round),
        values_(std::move(values)),
        among_relays_(among_relays),
        bytes_sent_(bytes_sent) {}

  Task run_lane() {
    while (next_block_ * site_block_values < values_.count()) {
      const std::size_t block = next_block_++;
      const Range range{block * site_block_values, std::min((block + 1) * site_block_values, values_.count())};
      // The relays' own messages come after a block's first.
      const MessageId id = round_.id.plus(block << 8);
      const int relay = site_[block % site_.size()];
      Task work = relay == workers_.me() ? relay_block(block, id, range) : hand_over(relay, id, range);
      co_await work;
      if (round_.is_void()) co_return;
    }
  }

 private:
  void send(int worker, const MessageId& id, Range range, Latch& done) {
    const Bytes bytes = bytes_of(values_, range);
    transport_.send(eager(Outgoing{workers_.peer(worker), id, bytes, round_.priority}), done);
    bytes_sent_ += bytes.size();
  }

  Task hand_over(int relay, MessageId id, Range range) {
    Latch done;
    if (round_.contributes(workers_.me())) send(relay, id, range, done);
    co_await round_.roll_call;
    if (round_.is_void()) co_return;
    const Bytes bytes = bytes_of(values_, range);
    transport_.receive(eager(Incoming{workers_.peer(relay), id, bytes.size(), bytes.data()}), done);
    co_await done;
  }

  Task relay_block(std::size_t block, MessageId id, Range range) {
    co_await round_.roll_call;
    if (round_.is_void()) co_return;
    const DType dtype = sum_type(values_.dtype);
    Buffer memory = transport_.spare_buffers().take(range.size() * size_of(dtype));
    const Tensor sums(memory.bytes().data(), dtype, {static_cast<std::int64_t>(range.size())});
    co_await sum_site(id, range, sums);

    Round round{
        .id = id.plus(1), .priority = round_.priority, .divisor = round_.divisor, .operation = round_.operation};
    std::vector<int> members;
    for (const std::vector<int>& site : workers_.sites()) {
      members.push_back(site[block % site.size()]);
      round.weights.push_back(std::ranges::any_of(site, [&](int each) { return round_.contributes(each); }) ? 1 : 0);
    }
    const Communicator relays = workers_.subset(members);
    Task across = among_relays_(relays, round, sums, range.begin);
    co_await across;

    const Bytes result = bytes_of(values_, range);
    if (dtype == values_.dtype) std::ranges::copy(bytes_of(sums), result.begin());
    if (dtype != values_.dtype) convert(dtype, sums.data, values_.dtype, result.data(), range.size());
    transport_.spare_buffers().give_back(std::move(memory));
    Latch sent;
    for (const int worker : site_) {
      if (worker != workers_.me()) send(worker, id, range, sent);
    }
    co_await sent;
  }

  /// In the workers' order. A 16-bit sum is not rounded before it is whole.
  Task sum_site(MessageId id, Range range, Tensor sums) {
    BufferPool& pool = transport_.spare_buffers();
    const Bytes own = bytes_of(values_, range);
    std::vector<Buffer> buffers;
    const auto borrow = [&](std::size_t size_bytes) {
      return buffers.emplace_back(pool.take(size_bytes)).bytes().data();
    };
    std::vector<Term> terms;
    Latch received;
    for (const int worker : site_) {
      if (!round_.contributes(worker)) continue;
      std::byte* const values = worker == workers_.me() ? own.data() : borrow(own.size());
      terms.push_back({values, round_.weights[worker]});
      if (worker == workers_.me()) continue;
      transport_.receive(eager(Incoming{workers_.peer(worker), id, own.size(), values}), received);
    }
    co_await received;
    for (Term& term : terms) {
      if (sums.dtype == values_.dtype) break;
      std::byte* const wide = borrow(sums.size_bytes());
      convert(values_.dtype, std::exchange(term.values, wide), sums.dtype, wide, range.size());
    }
    combine(round_.operation, sums.dtype, terms, 1, bytes_of(sums));
    for (Buffer& buffer : buffers) pool.give_back(std::move(buffer));
  }

  const Communicator& workers_;
  Transport& transport_ = workers_.transport();
  const std::vector<int>& site_ = workers_.own_site();
  const Round& round_;
  Tensor values_;
  const AmongRelays& among_relays_;
  std::uint64_t& bytes_sent_;
  std::size_t next_block_ = 0;
};

}  // namespace

Task site_allreduce(const Communicator& workers, const Round& round, Tensor values, AmongRelays among_relays,
                    double share, std::uint64_t& bytes_sent) {
  SiteAllreduce allreduce(workers, round, values, among_relays, bytes_sent);
  // Each worker of the site relays its part of the open blocks, and those must fill its part of the slow link.
  const double block_bytes = share * site_block_values * static_cast<double>(size_of(sum_type(values.dtype)));
  const auto own_lanes =
      static_cast<std::size_t>(static_cast<double>(workers.transport().flight_bytes()) / block_bytes);
  const std::size_t lanes =
      std::min((4 + own_lanes) * workers.own_site().size(), values.count() / site_block_values + 1);
  Latch done;
  for (std::size_t lane = 0; lane < lanes; ++lane) workers.transport().executor().spawn(allreduce.run_lane(), done);
  co_await done;
}

}  // namespace poseidon

#include "core/scheme/block_sum.h"

#include <algorithm>

namespace poseidon {

void exchange_block(Transport& transport, int owner, const MessageId& id, Priority priority, Bytes block,
                    bool contributes, Latch& done) {
  if (contributes) transport.send({.peer = owner, .id = id, .bytes = block, .priority = priority}, done);
  // No byte of the result can come before the owner has the byte that it replaces.
  transport.receive({.peer = owner, .id = id, .size_bytes = block.size(), .into = block.data()}, done);
}

Task sum_block(Transport& transport, const std::vector<int>& workers, const Round& round, OwnedBlock block,
               BufferPool& pool) {
  std::vector<Buffer> buffers;
  std::vector<Term> terms;
  std::vector<std::size_t> arrived_bytes;
  std::byte* result = block.own_values;
  std::size_t summed_bytes = 0;

  const auto release_result = [&](std::size_t released_bytes) {
    for (const int worker : workers) {
      if (worker != transport.rank()) transport.release(worker, block.id, released_bytes);
    }
  };
  const auto sum_what_has_come = [&] {
    const std::size_t common_bytes = *std::ranges::min_element(arrived_bytes);
    if (common_bytes == summed_bytes) return;
    combine(round.operation, block.dtype, terms, round.divisor, {result + summed_bytes, common_bytes - summed_bytes});
    for (Term& term : terms) term.values += common_bytes - summed_bytes;
    summed_bytes = common_bytes;
    if (block.upstream) return transport.release(*block.upstream, block.id, summed_bytes);
    release_result(summed_bytes);
  };

  Latch received;
  for (std::size_t index = 0; index < workers.size(); ++index) {
    if (round.weights[index] == 0) continue;
    if (workers[index] == transport.rank()) {
      terms.push_back({block.own_values, round.weights[index]});
      arrived_bytes.push_back(block.size_bytes);
      continue;
    }
    std::byte* values = buffers.emplace_back(pool.take(block.size_bytes)).bytes().data();
    if (result == nullptr) result = values;
    const auto on_fragment = [&, term = terms.size()](std::size_t offset, ConstBytes fragment) {
      arrived_bytes[term] = offset + fragment.size();
      sum_what_has_come();
    };
    Incoming contribution{workers[index], block.id, block.size_bytes, values, on_fragment};
    contribution.is_eager = block.is_eager;
    transport.receive(std::move(contribution), received);
    terms.push_back({values, round.weights[index]});
    arrived_bytes.push_back(0);
  }

  Latch sent;
  for (const int worker : workers) {
    if (worker == transport.rank()) continue;
    Outgoing message{worker, block.id, {result, block.size_bytes}, round.priority, /*released_bytes=*/0};
    message.is_eager = block.is_eager;
    transport.send(message, sent);
  }
  if (block.upstream) {
    const auto pass_on = [&](std::size_t offset, ConstBytes fragment) { release_result(offset + fragment.size()); };
    if (!terms.empty())
      transport.send({*block.upstream, block.id, {result, block.size_bytes}, round.priority, 0}, sent);
    transport.receive({*block.upstream, block.id, block.size_bytes, result, pass_on}, sent);
  }
  if (!terms.empty()) sum_what_has_come();  // The owner may be the only one who contributes.
  co_await received;
  if (block.on_summed) block.on_summed();
  co_await sent;
  for (Buffer& buffer : buffers) pool.give_back(std::move(buffer));
}

}  // namespace poseidon

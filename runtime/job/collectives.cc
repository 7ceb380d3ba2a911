#include "runtime/job/collectives.h"

#include <fmt/core.h>

#include <array>
#include <cstring>

#include "core/keeper/status_page.h"
#include "core/math/tensor_view.h"
#include "runtime/plan/schemes.h"

namespace poseidon {
namespace {

/// The caller is waiting, so these go ahead of every gradient.
constexpr Priority urgent_priority = -1;

Task ring_broadcast(const Communicator& workers, MessageId id, int root, Bytes bytes) {
  Transport& transport = workers.transport();
  const int position = workers.ring_position(workers.me());
  const int left_peer = workers.peer(workers.ring_member(position - 1));
  const int right_peer = workers.peer(workers.ring_member(position + 1));
  const bool is_first = workers.me() == root;
  const bool is_last = workers.ring_member(position + 1) == root;
  Latch done;
  if (!is_last) transport.send({right_peer, id, bytes, urgent_priority, is_first ? bytes.size() : 0}, done);
  const auto pass_on = [&](std::size_t offset, ConstBytes fragment) {
    if (!is_last) transport.release(right_peer, id, offset + fragment.size());
  };
  if (!is_first) transport.receive({left_peer, id, bytes.size(), bytes.data(), pass_on}, done);
  co_await done;
}

Task allgather_parts(const Communicator& workers, MessageId id, Bytes all) {
  const std::size_t size_bytes = all.size() / workers.size();
  Latch done;
  for (int worker = 0; worker < workers.size(); ++worker) {
    if (worker == workers.me()) continue;
    const int peer = workers.peer(worker);
    workers.transport().send({peer, id, all.subspan(workers.me() * size_bytes, size_bytes), urgent_priority}, done);
    workers.transport().receive({peer, id, size_bytes, all.data() + worker * size_bytes}, done);
  }
  co_await done;
}

Task send_to_chief(const Communicator& workers, MessageId id, ConstBytes mine, std::span<const Buffer> others) {
  Latch done;
  if (workers.me() != 0) workers.transport().send({workers.peer(0), id, mine, urgent_priority}, done);
  for (int worker = 1; const Buffer& buffer : others) {
    workers.transport().receive({workers.peer(worker++), id, buffer.bytes().size(), buffer.bytes().data()}, done);
  }
  co_await done;
}

Task shift_along_ring(const Communicator& workers, MessageId id, ConstBytes out, Bytes in) {
  const int position = workers.ring_position(workers.me());
  Latch done;
  workers.transport().send({workers.peer(workers.ring_member(position + 1)), id, out, urgent_priority}, done);
  workers.transport().receive({workers.peer(workers.ring_member(position - 1)), id, in.size(), in.data()}, done);
  co_await done;
}

}  // namespace

void Collectives::run(Task task, const std::string& call) {
  job_.engine().run(std::move(task), {collective_channel, [&] { return call; }});
}

void Collectives::check(const std::function<void()>& checks) {
  try {
    checks();
  } catch (const Error& error) {
    allgather_bytes(fmt::format("a call that was refused ({})", error.what()), {});
    throw;
  }
}

std::vector<ByteString> Collectives::allgather_bytes(const std::string& call, ConstBytes mine) {
  if (job_.is_server()) throw Error(fmt::format("{} is for workers, and this rank is a server", call));
  if (WorkerClock* clock = job_.clock()) clock->rest();
  ByteString payload;
  write_bytes(payload, bytes_of(call));
  payload.insert(payload.end(), mine.begin(), mine.end());
  write(payload, own_status_page().stop_is_requested.load());
  std::vector<ByteString> payloads;
  run(job_.workers().allgather(next_id(), std::move(payload), payloads), call);

  const std::string chiefs_call(text_of(ByteReader(payloads.front()).read_bytes()));
  for (int worker = 0; worker < job_.workers().size(); ++worker) {
    ByteString& theirs = payloads[worker];
    const ConstBytes their_call = ByteReader(theirs).read_bytes();
    if (text_of(their_call) != chiefs_call) {
      throw Error(fmt::format("the workers' calls differ: {} is in {}, and {} is in {}", job_.worker_name(0),
                              chiefs_call, job_.worker_name(worker), text_of(their_call)));
    }
    if (theirs.back() != std::byte{0}) job_.agree_to_stop();
    theirs.pop_back();
    theirs.erase(theirs.begin(), theirs.begin() + (their_call.data() + their_call.size() - theirs.data()));
  }
  return payloads;
}

void Collectives::allreduce(const Tensor& values, Reduction reduction) {
  check([&] {
    check_tensor(values, "the tensor for allreduce");
    if (reduction == Reduction::mean && !is_floating(values.dtype)) {
      throw Error(fmt::format("the mean of {0} values is no {0}: take their sum and divide it", name_of(values.dtype)));
    }
  });
  constexpr std::array reduction_names{"sum", "mean", "min", "max"};
  constexpr std::array operations{Operation::sum, Operation::sum, Operation::min, Operation::max};
  const auto index = static_cast<std::size_t>(reduction);
  const std::string call = fmt::format("allreduce({}, {})", describe(values), reduction_names.at(index));

  const Communicator& workers = job_.workers();
  const auto scheme =
      make_scheme(SchemeKind::allreduce, FactorKind::none, host_device(), workers, job_.servers(), job_.config());
  scheme->stage({values});
  const std::vector<ByteString> payloads = allgather_bytes(call, scheme->metadata());
  const Round round{.id = next_id(),
                    .priority = urgent_priority,
                    .weights = std::vector<double>(workers.size(), 1),
                    .divisor = reduction == Reduction::mean ? workers.size() : 1.0,
                    .metadata = {payloads.begin(), payloads.end()},
                    .operation = operations.at(index)};
  run(scheme->exchange(round), call);
  scheme->finish(round);
}

void Collectives::broadcast(const Tensor& values, int root) {
  check([&] {
    check_tensor(values, "the tensor for broadcast");
    if (root < 0 || root >= job_.workers().size()) {
      throw Error(fmt::format("broadcast from worker {}, but there are {} workers", root, job_.workers().size()));
    }
  });
  const std::string call = fmt::format("broadcast({}, root {})", describe(values), root);
  allgather_bytes(call, {});
  copy_from(root, host_device(), std::array{bytes_of(values)}, call);
}

void Collectives::allgather(const ConstTensor& mine, const Tensor& all) {
  const Communicator& workers = job_.workers();
  check([&] {
    check_tensor(mine, "the input of allgather");
    check_tensor(all, "the output of allgather");
    if (all.dtype != mine.dtype || all.count() != mine.count() * workers.size()) {
      throw Error(fmt::format("allgather of {} from {} workers does not fit {}", describe(mine), workers.size(),
                              describe(all)));
    }
  });
  const std::string call = fmt::format("allgather({})", describe(mine));
  allgather_bytes(call, {});
  if (mine.count() == 0) return;
  std::memmove(bytes_of(all).data() + workers.me() * mine.size_bytes(), mine.data, mine.size_bytes());
  run(allgather_parts(workers, next_id(), bytes_of(all)), call);
}

void Collectives::barrier() { allgather_bytes("barrier()", {}); }

void Collectives::copy_from(int root, Device& device, std::span<const Bytes> buffers, const std::string& call) {
  const Communicator& workers = job_.workers();
  if (workers.size() == 1) return;
  const auto pass_on = [&, id = next_id()](std::uint64_t number, Bytes piece) {
    return ring_broadcast(workers, id.plus(number), root, piece);
  };
  const Access access = workers.me() == root ? Access::read : Access::write;
  run(in_pieces(workers.transport().executor(), device, {buffers.begin(), buffers.end()}, access, pass_on), call);
}

std::vector<Buffer> Collectives::gather_bytes(ConstBytes mine, const std::string& call) {
  const Communicator& workers = job_.workers();
  const std::vector<ByteString> sizes = allgather_bytes(call, bytes_of_value(mine.size()));
  std::vector<Buffer> others;
  for (int worker = 1; workers.me() == 0 && worker < workers.size(); ++worker) {
    others.emplace_back().resize(ByteReader(sizes[worker]).read<std::size_t>());
  }
  run(send_to_chief(workers, next_id(), mine, others), call);
  return others;
}

void Collectives::shift(ConstBytes out, Bytes in, const std::string& call) {
  run(shift_along_ring(job_.workers(), next_id(), out, in), call);
}

}  // namespace poseidon

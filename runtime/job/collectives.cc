#include "runtime/job/collectives.h"

#include <fmt/core.h>

#include <array>
#include <cstring>

#include "core/gpu/nccl_group.h"
#include "core/keeper/status_page.h"
#include "core/math/tensor_view.h"
#include "runtime/job/job.h"

namespace poseidon {
namespace {

/// The caller is waiting, so these go ahead of every gradient.
constexpr Priority urgent_priority = -1;

struct CallAnswer {
  ConstBytes call;
  ConstBytes payload;
  bool stops = false;

  static auto fields(auto& self) { return std::tie(self.call, self.payload, self.stops); }
};

Task ring_broadcast(const Communicator& workers, MessageId id, int root, Bytes bytes) {
  Transport& transport = workers.transport();
  const int right_peer = workers.peer(workers.right());
  const bool is_first = workers.me() == root;
  const bool is_last = workers.right() == root;
  Latch done;
  if (!is_last) transport.send({right_peer, id, bytes, urgent_priority, is_first ? bytes.size() : 0}, done);
  const auto pass_on = [&](std::size_t offset, ConstBytes fragment) {
    if (!is_last) transport.release(right_peer, id, offset + fragment.size());
  };
  if (!is_first) transport.receive({workers.peer(workers.left()), id, bytes.size(), bytes.data(), pass_on}, done);
  co_await done;
}

Task broadcast_through_host(const Communicator& workers, MessageId id, int root, Device& device,
                            std::vector<Bytes> buffers) {
  const auto pass_on = [&workers, id, root](std::uint64_t number, Bytes piece) {
    return ring_broadcast(workers, id.plus(number), root, piece);
  };
  const Access access = workers.me() == root ? Access::read : Access::write;
  return in_pieces(workers.transport().executor(), device, std::move(buffers), access, pass_on);
}

Task send_to_chief(const Communicator& workers, MessageId id, ConstBytes mine, std::span<const Buffer> others) {
  Latch done;
  if (workers.me() != 0) workers.transport().send({workers.peer(0), id, mine, urgent_priority}, done);
  for (int worker = 1; const Buffer& buffer : others) {
    workers.transport().receive({workers.peer(worker++), id, buffer.bytes().size(), buffer.bytes().data()}, done);
  }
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
    allgather_bytes(fmt::format("a call that was refused ({})", error.what()));
    throw;
  }
}

ByteString Collectives::answer(const std::string& call, ConstBytes payload) {
  if (job_.is_server()) throw Error(fmt::format("{} is for workers, and this rank is a server", call));
  if (WorkerClock* clock = job_.clock()) clock->rest();
  return serialize(CallAnswer{bytes_of(call), payload, own_status_page().stop_is_requested.load()});
}

std::optional<std::string> Collectives::read_answers(const std::vector<ByteString>& answers,
                                                     std::vector<ConstBytes>& payloads) {
  const std::string_view chiefs_call = text_of(deserialize<CallAnswer>(answers.front()).call);
  for (int worker = 0; worker < job_.workers().size(); ++worker) {
    const auto [call, payload, stops] = deserialize<CallAnswer>(answers[worker]);
    if (text_of(call) != chiefs_call) {
      return fmt::format("the workers' calls differ: {} is in {}, and {} is in {}", job_.worker_name(0), chiefs_call,
                         job_.worker_name(worker), text_of(call));
    }
    if (stops) job_.agree_to_stop();
    payloads.push_back(payload);
  }
  return std::nullopt;
}

std::vector<ByteString> Collectives::allgather_bytes(const std::string& call, ConstBytes mine) {
  ByteString own_answer = answer(call, mine);
  const MessageId id = next_id();
  std::vector<ByteString> answers;
  run(job_.workers().allgather(id, std::move(own_answer), answers), call);
  std::vector<ConstBytes> payloads;
  if (const std::optional<std::string> mismatch = read_answers(answers, payloads)) {
    // Another worker may be in an allreduce, whose values leave beside its answer.
    job_.engine().locked([&] { job_.engine().transport().call_off(id); });
    throw Error(*mismatch);
  }
  std::vector<ByteString> copies;
  copies.reserve(payloads.size());
  for (const ConstBytes payload : payloads) copies.emplace_back(payload.begin(), payload.end());
  return copies;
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
  const auto scheme = plain_allreduce().make(job_.context_on(host_device()));
  scheme->stage({values});
  RoundOpening opening{.answer = answer(call, scheme->metadata()), .read = {}};
  Round round{.id = next_id().plus(1),
              .priority = urgent_priority,
              .divisor = reduction == Reduction::mean ? workers.size() : 1.0,
              .operation = operations.at(index)};
  std::vector<ByteString> answers;
  std::optional<std::string> mismatch;
  opening.read = [&](const std::vector<ByteString>& all) {
    round.weights.assign(all.size(), 1);
    mismatch = read_answers(all, round.metadata);
    return !mismatch;
  };
  run(run_round(workers, *scheme, round, std::move(opening), answers), call);
  if (mismatch) throw Error(*mismatch);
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
  allgather_bytes(call);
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
  allgather_bytes(call);
  std::vector<Bytes> parts;
  for (int worker = 0; worker < workers.size(); ++worker)
    parts.push_back(bytes_of(all, even_part(all.count(), workers.size(), worker)));
  if (mine.count() > 0) std::memmove(parts[workers.me()].data(), mine.data, mine.size_bytes());
  run(allgather_through_host(workers, host_device(), next_id(), urgent_priority, std::move(parts)), call);
}

void Collectives::copy_from(int root, Device& device, std::span<const Bytes> buffers, const std::string& call) {
  if (job_.workers().size() == 1) return;
  run(broadcast_through_host(job_.workers(), next_id(), root, device, {buffers.begin(), buffers.end()}), call);
}

Task Collectives::broadcast_after_roll_call(MessageId id, int root, Device& device, Bytes bytes) {
  if (nccl_group_among(job_.workers(), device) == nullptr)
    return broadcast_through_host(job_.workers(), id, root, device, {bytes});
  std::vector<Bytes> parts(job_.workers().size());
  parts[root] = bytes;
  return device.nccl_group()->broadcast_each(id, urgent_priority, std::move(parts));
}

std::vector<Buffer> Collectives::gather_bytes(ConstBytes mine, const std::string& call) {
  const Communicator& workers = job_.workers();
  const std::vector<std::size_t> sizes = allgather_values(call, mine.size());
  std::vector<Buffer> others;
  for (int worker = 1; workers.me() == 0 && worker < workers.size(); ++worker) {
    others.emplace_back().resize(sizes[worker]);
  }
  run(send_to_chief(workers, next_id(), mine, others), call);
  return others;
}

}  // namespace poseidon

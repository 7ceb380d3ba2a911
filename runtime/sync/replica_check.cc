#include "runtime/sync/replica_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "core/base/log.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// The first check follows the first update, which is when most mistakes show.
bool is_due(std::uint64_t step) {
  constexpr std::uint64_t period_steps = 100;
  return step % period_steps == 1;
}

Task pass_weights(const Communicator& workers, int worker, MessageId id, Bytes piece) {
  Latch done;
  if (workers.me() == 0) {
    workers.transport().send({workers.peer(worker), id, piece}, done);
  } else {
    workers.transport().receive({workers.peer(0), id, piece.size(), piece.data()}, done);
  }
  co_await done;
}

}  // namespace

ReplicaCheck::ReplicaCheck(Job& job, Device& device, const std::vector<Parameter>& parameters)
    : job_(job), device_(device), parameters_(parameters), id_{job.new_channel()} {}

Task ReplicaCheck::compare(std::uint64_t step) {
  std::vector<ConstBytes> runs;
  for (const Parameter& parameter : parameters_) {
    runs.emplace_back(parameter.weights.data == nullptr ? Bytes() : bytes_of(parameter.weights));
  }
  device_.checksum(runs, own_checksums_.resize_for<std::uint64_t>(runs.size()));
  ++id_.round;
  step_ = step;
  return share_checksums(device_.caught_up());
}

Task ReplicaCheck::share_checksums(Task summed) {
  co_await summed;
  const Bytes mine = own_checksums_.bytes();
  Task roll_call = job_.workers().allgather(id_, {mine.begin(), mine.end()}, checksums_);
  co_await roll_call;
}

void ReplicaCheck::start_if_due(std::uint64_t step) {
  if (!is_due(step) || job_.workers().size() == 1) return;
  Task compared = compare(step);
  travelling_ = true;
  job_.engine().start(report(std::move(compared)));
}

void ReplicaCheck::mend(std::uint64_t step) {
  Task compared = compare(step);
  job_.engine().run(copy_chiefs_weights(std::move(compared)), awaited());
}

std::vector<std::size_t> ReplicaCheck::drifted(int worker) const {
  ByteReader chiefs(checksums_.front());
  ByteReader theirs(checksums_[worker]);
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (chiefs.read<std::uint64_t>() != theirs.read<std::uint64_t>()) indices.push_back(index);
  }
  return indices;
}

Task ReplicaCheck::move_weights(std::size_t index, int worker) {
  const Communicator& workers = job_.workers();
  return in_pieces(workers.transport().executor(), device_, {bytes_of(parameters_[index].weights)},
                   workers.me() == 0 ? Access::read : Access::write,
                   [&workers, worker, id = id_.plus(index)](std::uint64_t number, Bytes piece) {
                     return pass_weights(workers, worker, id.plus(number), piece);
                   });
}

Task ReplicaCheck::report(Task compared) {
  co_await compared;
  for (int worker = 1; job_.workers().me() == 0 && worker < job_.workers().size(); ++worker) {
    if (checksums_[worker] == checksums_.front()) continue;
    warn(worker, drifted(worker));
    break;
  }
  travelling_ = false;
}

Task ReplicaCheck::copy_chiefs_weights(Task compared) {
  co_await compared;
  const int me = job_.workers().me();
  for (int worker = 1; worker < job_.workers().size(); ++worker) {
    if (me != 0 && me != worker) continue;
    for (const std::size_t index : drifted(worker)) co_await move_weights(index, worker);
  }
}

void ReplicaCheck::warn(int worker, const std::vector<std::size_t>& drifted) {
  if (!std::has_single_bit(++findings_)) return;  // Ever more rarely.
  log_line(fmt::format(
      "warning: in step {}, {} differed from the chief in {} of {} parameters, first in '{}'. Unless the program means "
      "that, see that every worker applies the same update, or call mend_replicas after it",
      step_ + 1, job_.worker_name(worker), drifted.size(), parameters_.size(), parameters_[drifted.front()].name));
}

Awaited ReplicaCheck::awaited() const {
  return {id_.channel, [step = step_ + 1] { return fmt::format("the check of the weights in step {}", step); }};
}

}  // namespace poseidon

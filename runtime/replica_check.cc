#include "runtime/replica_check.h"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <bit>

#include "core/log.h"
#include "core/tensor_view.h"

namespace poseidon {
namespace {

/// The first check follows the first update, which is when most mistakes show.
bool is_due(std::uint64_t step) {
  constexpr std::uint64_t period_steps = 100;
  return step % period_steps == 1;
}

}  // namespace

ReplicaCheck::ReplicaCheck(Job& job, const std::vector<Parameter>& parameters)
    : job_(job), parameters_(parameters), id_{job.new_channel()} {}

void ReplicaCheck::start(std::uint64_t step) {
  if (!is_due(step) || job_.workers().size() == 1) return;
  Note mine;
  for (const Parameter& parameter : parameters_) {
    const auto* data = static_cast<const Bytef*>(parameter.weights.data);
    write(mine, static_cast<std::uint32_t>(data == nullptr ? 0 : crc32_z(0, data, parameter.weights.size_bytes())));
  }
  id_.round = step;
  travelling_ = true;
  job_.engine().start(compare(std::move(mine)));
}

std::vector<std::size_t> ReplicaCheck::drifted(int worker) const {
  NoteReader chiefs(checksums_.front());
  NoteReader theirs(checksums_[worker]);
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (chiefs.read<std::uint32_t>() != theirs.read<std::uint32_t>()) indices.push_back(index);
  }
  return indices;
}

Task ReplicaCheck::compare(Note mine) {
  const Communicator& workers = job_.workers();
  Task roll_call = workers.share(id_, std::move(mine), checksums_);
  co_await roll_call;
  Latch done;
  for (const std::size_t index : drifted(workers.me())) {
    const Bytes copy = chiefs_weights_[index].resize(parameters_[index].weights.size_bytes());
    workers.transport().receive({workers.peer(0), id_.plus(index), copy.size(), copy.data()}, done);
  }
  bool warned = false;
  for (int worker = 1; workers.me() == 0 && worker < workers.size(); ++worker) {
    const std::vector<std::size_t> indices = drifted(worker);
    if (!indices.empty() && !std::exchange(warned, true)) warn(worker, indices);
    for (const std::size_t index : indices) {
      workers.transport().send({workers.peer(worker), id_.plus(index), bytes_of(parameters_[index].weights)}, done);
    }
  }
  co_await done;
  travelling_ = false;
}

void ReplicaCheck::warn(int worker, const std::vector<std::size_t>& drifted) {
  if (!std::has_single_bit(++mends_)) return;  // Ever more rarely.
  log_line(fmt::format(
      "warning: before step {}, {} differed from the chief in {} of {} parameters, first in '{}', and now takes the "
      "chief's weights ({} so far). Hosts with different CPUs do this; otherwise, see that every worker applies the "
      "same update",
      id_.round + 1, job_.worker_name(worker), drifted.size(), parameters_.size(), parameters_[drifted.front()].name,
      mends_ == 1 ? "once" : fmt::format("{} times", mends_)));
}

Awaited ReplicaCheck::awaited() const {
  return {id_.channel, [step = id_.round + 1] { return fmt::format("the check of the weights in step {}", step); }};
}

void ReplicaCheck::mend() {
  for (const auto& [index, copy] : std::exchange(chiefs_weights_, {})) {
    std::ranges::copy(copy.bytes(), bytes_of(parameters_[index].weights).begin());
  }
}

}  // namespace poseidon

#include "runtime/sync/background_check.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/math/tensor_view.h"

namespace poseidon {

BackgroundCheck::BackgroundCheck(Job& job, Device& device, const std::vector<Parameter>& parameters)
    : job_(job),
      device_(device),
      check_([&job](int worker) { return job.worker_name(worker); },
             "Unless the program means that, see that every worker applies the same update, or call mend_replicas "
             "after it"),
      id_{job.new_channel()} {
  for (const Parameter& parameter : parameters) {
    if (parameter.weights.data != nullptr && parameter.weights.count() > 0) parameters_.push_back(&parameter);
  }
}

void BackgroundCheck::start_if_due() {
  if (!parameters_.empty() && job_.workers().size() > 1 && check_.begin_step()) job_.engine().start(check(true));
}

void BackgroundCheck::mend() {
  job_.engine().run(check(false), awaited());
  std::vector<Bytes> weights;
  for (const Parameter* parameter : parameters_) {
    if (std::ranges::count(unequal_, parameter->name) > 0) weights.push_back(bytes_of(parameter->weights));
  }
  job_.collectives().copy_from(0, device_, weights, "mend_replicas()");
}

Task BackgroundCheck::check(bool warns) {
  std::vector<ConstBytes> runs;
  for (const Parameter* parameter : parameters_) runs.emplace_back(bytes_of(parameter->weights));
  device_.checksum(runs, checksums_.resize_for<std::uint64_t>(runs.size()));
  ++id_.round;
  travelling_ = true;
  return compare(device_.caught_up(), warns);
}

Task BackgroundCheck::compare(Task summed, bool warns) {
  co_await summed;
  std::vector<Fingerprint> weights;
  ByteReader checksums(checksums_.bytes());
  for (const Parameter* parameter : parameters_)
    weights.push_back({parameter->name, "", checksums.read<std::uint64_t>()});
  Task gathered = job_.workers().allgather(id_, check_.describe(weights), descriptions_);
  co_await gathered;
  // A check that the program asks for leaves the schedule and the one warning as they are.
  const ReplicaCheck::Verdict verdict = warns ? check_.judge(descriptions_) : ReplicaCheck(check_).judge(descriptions_);
  if (warns && verdict.warning && job_.workers().me() == 0) log_line("warning: " + *verdict.warning);
  unequal_ = verdict.unequal;
  travelling_ = false;
}

Awaited BackgroundCheck::awaited() const {
  return {id_.channel, [step = check_.step()] { return fmt::format("the check of the weights in step {}", step); }};
}

}  // namespace poseidon

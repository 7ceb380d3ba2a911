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
  if (parameters_.empty() || job_.workers().size() == 1 || !check_.begin_step()) return;
  ++id_.round;
  travelling_ = true;
  job_.engine().start(compare(take_checksums()));
}

void BackgroundCheck::mend() {
  job_.engine().run(take_checksums(), awaited());
  const auto everyones =
      job_.collectives().allgather_values("mend_replicas()", std::vector(sums_.begin(), sums_.end()));
  std::vector<Bytes> unequal;
  for (std::size_t index = 0; index < sums_.size(); ++index) {
    const auto differs = [&](const std::vector<std::uint64_t>& theirs) { return theirs.at(index) != sums_[index]; };
    if (std::ranges::any_of(everyones, differs)) unequal.push_back(bytes_of(parameters_[index]->weights));
  }
  job_.collectives().copy_from(0, device_, unequal, "mend_replicas()");
}

Task BackgroundCheck::take_checksums() {
  std::vector<ConstBytes> runs;
  for (const Parameter* parameter : parameters_) runs.emplace_back(bytes_of(parameter->weights));
  sums_ = {memory_.resize_for<std::uint64_t>(runs.size()), runs.size()};
  device_.checksum(runs, sums_.data());
  return device_.caught_up();
}

Task BackgroundCheck::compare(Task summed) {
  co_await summed;
  std::vector<Fingerprint> weights;
  for (const std::uint64_t sum : sums_) weights.push_back({parameters_[weights.size()]->name, "", sum});
  Task gathered = job_.workers().allgather(id_, check_.describe(weights), descriptions_);
  co_await gathered;
  const std::optional<std::string> warning = check_.judge(descriptions_).warning;
  if (warning && job_.is_chief()) log_line("warning: " + *warning);
  travelling_ = false;
}

Awaited BackgroundCheck::awaited() const {
  return {id_.channel, [step = check_.step()] { return fmt::format("the check of the weights in step {}", step); }};
}

}  // namespace poseidon

// The training loop.
#include <algorithm>
#include <cmath>

#include "worker/base/fail.h"
#include "worker/progress.h"
#include "worker/train.h"

namespace worker {
namespace {

struct Length {
  std::int64_t last_step = 0;
  /// For the schedule: the steps of a whole run at this batch size. A resume may have changed that.
  std::int64_t whole_steps = 0;
};

Length length_of(const Options& options, const Batches& batches) {
  const std::int64_t epochs = options.epochs.value_or(default_epochs);
  const std::int64_t last_step = batches.first_step_of(epochs);
  if (options.max_steps && (!options.epochs || *options.max_steps < last_step)) {
    return {*options.max_steps, *options.max_steps};
  }
  return {last_step, epochs * batches.steps_per_epoch()};
}

/// No loss has seen the last update, and a ReLU can hide a NaN.
void check_finite(const Network& network, std::int64_t step, const Options& options) {
  for (const Variable& variable : network.variables()) {
    if (!std::ranges::all_of(variable.values.span(), [](float value) { return std::isfinite(value); })) {
      diverged("the weights are", step, options);
    }
  }
}

}  // namespace

void diverged(std::string_view what, std::int64_t step, const Options& options) {
  fail("training diverged: {} not finite at step {}; try a rate below --lr {}", what, step, options.lr);
}

Ending run_steps(poseidon::Session& session, const Options& options, const Samples& samples, Network& network,
                 Checkpoints& checkpoints) {
  // Under staleness, a step is one worker's.
  const int sharers = session.is_asynchronous() ? 1 : session.size();
  const Position start = checkpoints.start();
  Batches batches(samples.count(), options.batch * sharers, options.seed, start);
  const auto [last_step, whole_steps] = length_of(options, batches);
  std::int64_t trained = 0;
  std::vector<std::uint8_t> labels;

  Progress progress(start.step, last_step, session.is_chief());
  while (!checkpoints.should_stop()) {
    const std::int64_t step = network.claim_step(last_step).value_or(last_step);
    if (step == last_step) break;
    const Position position = batches.position(step);
    if (checkpoints.is_due(step)) {
      network.show();
      check_finite(network, step, options);
      checkpoints.save_at_interval(position);
    }
    const std::span<const std::uint32_t> batch = batches.at(step);
    samples.gather(deal(batch, session.rank() % sharers, sharers), network.images(), labels);
    const double factor = rate_factor(options.schedule, whole_steps - (last_step - step), whole_steps);
    const Sgd sgd{static_cast<float>(options.lr * factor), static_cast<float>(options.momentum),
                  static_cast<float>(options.weight_decay)};
    const double loss = network.train(labels, sgd).loss;
    if (!std::isfinite(loss)) diverged("the loss is", step + 1, options);
    trained += std::ssize(labels);
    progress.finish_step(position, loss, std::ssize(labels), std::ssize(batch));
  }
  const std::int64_t steps = network.finish();
  check_finite(network, steps, options);
  return {batches.position(steps), steps < last_step, progress.median_step_ms(), trained};
}

}  // namespace worker

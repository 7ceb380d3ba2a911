#include "runtime/plan/auto_compression.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace poseidon {

Compression AutoCompression::review(const StepMeasures& step, Compression current, std::vector<Workload> models,
                                    const Config& config, Payloads payloads) {
  constexpr double shortest_hold_s = 30;
  constexpr double longest_hold_s = 480;
  const double step_s = step.compute_s + step.wait_s;
  const double tolerable_s = tolerable_wait_s(step.compute_s);
  // Workers also wait a little for each other.
  const bool surely_waits = step.wait_s > 2 * tolerable_s;
  since_change_s_ += static_cast<double>(step.steps) * step_s;
  is_on_trial_ &= since_change_s_ < 2 * shortest_hold_s;

  if (std::isfinite(step.link_bytes_per_s)) link_bytes_per_s_ = step.link_bytes_per_s;
  // Updates have a whole step to travel, so if they are late, the link has been full.
  if (current.of_updates() && surely_waits && step.sent_bytes > 0) {
    link_bytes_per_s_ = std::min(step.link_bytes_per_s, step.sent_bytes / step_s);
  }
  const double rate = link_bytes_per_s_.value_or(models.front().costs.host.link_bytes_per_s);
  const auto choose = [&](double link_share) {
    for (Workload& model : models) {
      model.costs.host.link_bytes_per_s = link_share * rate;
      if (!model.costs.uses_nccl()) model.costs.rates.link_bytes_per_s = link_share * rate;
    }
    return compression_for_link(step.compute_s, models, config, payloads);
  };

  const Compression stronger = step.wait_s > tolerable_s ? choose(/*link_share=*/1) : current;
  // There is no way back from updates, so a short jam must not lead there.
  const bool is_sure = std::exchange(wanted_updates_, stronger.of_updates()) || step.wait_s > 6 * tolerable_s;
  if (is_stronger(stronger, current) && (is_sure || stronger.of_updates() == current.of_updates())) {
    hold_s_ = std::exchange(is_on_trial_, false) ? std::clamp(2 * hold_s_, shortest_hold_s, longest_hold_s)
                                                 : std::max(hold_s_, shortest_hold_s);
    since_change_s_ = 0;
    return stronger;
  }
  if (surely_waits || since_change_s_ < hold_s_) return current;
  // With a margin, so that the choice does not swing to and fro.
  const Compression milder = choose(/*link_share=*/0.75);
  if (!is_stronger(current, milder)) return current;
  is_on_trial_ = true;
  since_change_s_ = 0;
  return milder;
}

}  // namespace poseidon

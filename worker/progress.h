// Times the steps and shows how training goes, from what this worker knows: it asks no other.
#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <utility>
#include <vector>

#include "worker/data/batches.h"

namespace worker {

class Progress {
 public:
  /// The clock starts here.
  Progress(std::int64_t first_step, std::int64_t last_step, bool shown)
      : reached_step_(first_step),
        last_step_(last_step),
        warm_up_steps_(std::min(warm_up_steps, (last_step - first_step) / 2)),
        shown_(shown),
        // mpirun gives a rank a pseudo-terminal for stdout even when its own goes to a file, but never for stderr.
        on_terminal_(isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0) {
    step_ms_.reserve(kept_steps);
  }

  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (shown_ && on_terminal_ && own_steps_ > 0) std::putchar('\n');
  }

  /// Takes this worker's summed loss and samples, and the size of the step's whole batch. The steps since its last
  /// one were other workers'.
  void finish_step(const Position& position, double loss, std::int64_t samples, std::int64_t batch) {
    const Clock::time_point now = Clock::now();
    if (const std::int64_t timed = own_steps_ - warm_up_steps_; timed >= 0) {
      if (step_ms_.size() < kept_steps) step_ms_.emplace_back();
      step_ms_[timed % kept_steps] = std::chrono::duration<double, std::milli>(now - step_start_).count();
    }
    step_start_ = now;
    ++own_steps_;

    const std::int64_t steps = position.step + 1 - std::exchange(reached_step_, position.step + 1);
    window_.steps += steps;
    window_.loss += loss;
    window_.samples += samples;
    window_.images += steps * batch;
    const double window_s = std::chrono::duration<double>(now - window_.start).count();
    const bool due =
        own_steps_ == 1 || reached_step_ == last_step_ || window_s >= (on_terminal_ ? terminal_period_s : log_period_s);
    if (shown_ && due) show(position.epoch, window_s);
  }

  /// Of the latest steps, without the first few, which fill the pipeline and the caches. Empty if there was none.
  [[nodiscard]] std::optional<double> median_step_ms() const {
    if (step_ms_.empty()) return std::nullopt;
    std::vector<double> sorted = step_ms_;
    std::ranges::sort(sorted);
    return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
  }

 private:
  static constexpr std::int64_t warm_up_steps = 3;
  static constexpr std::size_t kept_steps = 10'000;
  static constexpr double terminal_period_s = 0.25;
  static constexpr double log_period_s = 3;

  using Clock = std::chrono::steady_clock;

  /// What has happened since the last line.
  struct Window {
    Clock::time_point start = Clock::now();
    std::int64_t steps = 0;
    double loss = 0;
    std::int64_t samples = 0;
    std::int64_t images = 0;
  };

  void show(std::int64_t epoch, double window_s) {
    const double step_s = window_s / static_cast<double>(window_.steps);
    const auto left_s = static_cast<std::int64_t>(step_s * static_cast<double>(last_step_ - reached_step_));
    fmt::print("{}epoch {}  step {}/{}  loss {:.4f}  {:.0f} images/s  {}:{:02} left{}", on_terminal_ ? "\r" : "",
               epoch + 1, reached_step_, last_step_, window_.loss / static_cast<double>(window_.samples),
               static_cast<double>(window_.images) / window_s, left_s / 60, left_s % 60,
               on_terminal_ ? "\x1b[K" : "\n");
    std::fflush(stdout);
    window_ = {};
  }

  std::int64_t reached_step_;
  std::int64_t last_step_;
  std::int64_t warm_up_steps_;
  bool shown_;
  bool on_terminal_;
  std::int64_t own_steps_ = 0;
  std::vector<double> step_ms_;
  Clock::time_point step_start_ = Clock::now();
  Window window_;
};

}  // namespace worker

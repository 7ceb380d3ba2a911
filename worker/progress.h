#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

namespace worker {

/// Times the steps and shows how training goes, from what this worker knows: it asks no other.
class Progress {
 public:
  /// The clock starts here.
  Progress(std::int64_t steps, std::int64_t steps_per_epoch, bool shown);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Takes this worker's summed loss and samples, and the size of the combined batch.
  void finish_step(double loss, std::int64_t samples, std::int64_t combined_batch);

  /// Of the latest steps, without the first few, which fill the pipeline and the caches. Empty if there was none.
  [[nodiscard]] std::optional<double> median_step_ms() const;

 private:
  using Clock = std::chrono::steady_clock;

  /// What has happened since the last line.
  struct Window {
    Clock::time_point start = Clock::now();
    std::int64_t steps = 0;
    double loss = 0;
    std::int64_t samples = 0;
    std::int64_t images = 0;
  };

  void show(double window_s);

  std::int64_t steps_;
  std::int64_t steps_per_epoch_;
  bool shown_;
  bool on_terminal_;
  std::int64_t done_ = 0;
  std::vector<double> step_ms_;
  Clock::time_point step_start_ = Clock::now();
  Window window_;
};

}  // namespace worker

// Times the steps and shows how training goes, from what this worker knows: it asks no other.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "worker/data/batches.h"

namespace worker {

class Progress {
 public:
  /// The clock starts here.
  Progress(std::int64_t first_step, std::int64_t last_step, bool shown);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Takes this worker's summed loss and samples, and the size of the step's whole batch. The steps since its last
  /// one were other workers'.
  void finish_step(const Position& position, double loss, std::int64_t samples, std::int64_t batch);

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

  void show(std::int64_t epoch, double window_s);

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

// Keeps the job's compression, which is the same on all workers. Under `auto`, it times the steps and the link, and now
// and then the workers meet for a *review*, in which they choose again.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/transport/send_queue.h"
#include "runtime/plan/auto_compression.h"

namespace poseidon {

class Job;

class CompressionControl {
 public:
  /// A model counts for as long as it holds its entry.
  struct Entry {
    Workload workload;
    bool of_updates = false;
    std::atomic<double> backward_s = 0;  ///< In its last step.
  };

  explicit CompressionControl(Job& job) : job_(job) {}

  /// Whether the setting asks for any, and there is another worker.
  [[nodiscard]] bool is_on() const;
  [[nodiscard]] Compression current() const { return current_.value_or(Compression()); }
  /// Whether the optimizers have had their workers' own gradients already, in this job or before its checkpoint.
  [[nodiscard]] bool has_exchanged_updates() const { return has_exchanged_updates_; }
  /// For the models whose gradients travel.
  [[nodiscard]] int gradient_bits() const;

  /// Promises that the program calls `end_step`, so that its first compression need not be one that it can keep.
  void expect_reviews() { will_review_ = true; }
  /// A collective. The job's first model decides the first compression, which is one of gradients.
  std::shared_ptr<Entry> add(std::vector<Layer> layers, const CostModel& costs, bool of_updates = false);
  /// Goes on with a checkpoint's compression.
  void adopt(Compression saved);

  /// For the end of backward. Now and then it is a collective. Returns whether the compression has changed.
  bool end_step(bool allows_updates);

  /// A program runs ahead of its GPU, and then waits for it. That is computing, which no code would shorten. So any
  /// thread calls this when the GPU has done some work, with what the status page's `waited` was when it was asked to.
  void excuse_waits_since(std::chrono::nanoseconds waited);

 private:
  [[nodiscard]] std::vector<Workload> workloads() const;
  /// The first step also has the program's start, and the steps after a change still have the traffic from before it.
  [[nodiscard]] std::uint64_t last_untimed_step() const { return last_change_ == 0 ? 1 : last_change_ + 2; }
  [[nodiscard]] StepMeasures measure();
  Compression review(Payloads payloads);
  void set(Compression compression);

  Job& job_;
  std::optional<Compression> current_;
  std::vector<std::weak_ptr<Entry>> entries_;
  Clock::time_point made_ = Clock::now();
  std::uint64_t steps_ = 0;
  std::uint64_t next_review_ = 0;
  std::uint64_t last_change_ = 0;
  bool has_exchanged_updates_ = false;
  bool has_warned_ = false;
  bool will_review_ = false;
  AutoCompression auto_;

  std::mutex excuse_mutex_;  ///< Guards this group.
  std::chrono::nanoseconds excused_{};
  std::chrono::nanoseconds excused_until_{};

  // Since the last review:
  Clock::time_point step_began_;
  std::chrono::nanoseconds waited_before_{};
  double wait_s_ = 0;
  std::vector<double> computes_s_;
  LinkUse link_before_;
  std::uint64_t sent_before_ = 0;
};

}  // namespace poseidon

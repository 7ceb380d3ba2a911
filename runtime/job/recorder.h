// Keeps a rank's stats and its timeline. At the end of the job the chief gets everybody's, prints the summary, and
// writes the trace. They travel with the ranks' last messages, so nobody waits for them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/progress/engine.h"
#include "runtime/trace/profile.h"
#include "runtime/trace/trace_file.h"
#include "runtime/trace/worker_stats.h"

namespace poseidon {

class Job;

/// Any thread may call.
class Recorder {
 public:
  explicit Recorder(Job& job) : job_(job) {}

  /// Every rank calls it once it has its role, and before any message. Throws if the chief cannot write the trace.
  void open();

  /// Takes a model's layers and the channel of each. Waits count from the first model on.
  std::vector<LayerId> register_layers(std::span<const Layer> layers, std::vector<Channel> channels,
                                       std::optional<Rates> rates);
  /// For a tensor of `size_bytes` that has been exchanged.
  void count_exchange(std::uint64_t sent_bytes, std::size_t size_bytes);
  /// The same for one that went to the servers and came back.
  void count_trip_to_servers(std::size_t size_bytes);

  /// Closes the engine, and on the chief then reports.
  void close();

 private:
  struct Report {
    WorkerStats stats;
    std::vector<Span> spans;

    static auto fields(auto& self) { return std::tie(self.stats, self.spans); }
  };

  void count_wait(const Awaited& awaited, const Waited& waited);
  void send_to_chief();
  void print_summary() const;
  void write_trace_file();
  [[nodiscard]] int chief() const;

  Job& job_;
  std::atomic<bool> is_open_ = false;
  Clock::time_point opened_ = Clock::now();
  double trip_tensors_ = 0;  ///< This worker's part of the traffic, for each tensor that goes to the servers.
  std::optional<TraceFile> trace_file_;  ///< Only the chief has it.
  std::vector<Clock::duration> clock_offsets_;
  std::map<int, Report> reports_;  ///< By rank.

  std::mutex mutex_;  ///< Guards this group.
  std::optional<Clock::time_point> training_since_;
  WorkerStats stats_;
  std::map<std::string, LayerId> ids_;
  std::vector<std::string> names_;
  std::vector<TracedModel> models_;
};

}  // namespace poseidon

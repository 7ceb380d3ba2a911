// Puts the ranks' output on psd_run's own. When one worker fails, the others' tracebacks only tell of the loss, and may
// come before the news does. So a traceback waits a moment, and is left to the log if another rank has turned out
// to be at fault.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <map>
#include <string>
#include <string_view>

#include "core/base/clock.h"
#include "launcher/job/job_spec.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/traceback.h"

namespace poseidon::launcher {

class Terminal {
 public:
  static constexpr int no_rank = -1;

  explicit Terminal(const JobSpec& job) : job_(job) {}

  void print(int rank, std::string_view out, std::string_view errors) {
    show(STDOUT_FILENO, rank, out);
    const std::size_t traceback = held_.contains(rank) ? 0 : first_traceback(errors);
    if (job_.shown == Shown::all || traceback == std::string_view::npos) return show(STDERR_FILENO, rank, errors);
    show(STDERR_FILENO, rank, errors.substr(0, traceback));
    if (Held& held = held_[rank]; !held.is_dropped) held.text += errors.substr(traceback);
  }

  /// Call it often. `culprit` is the rank at fault, once the job has failed.
  void release(int culprit, bool has_ended) {
    constexpr double hold_s = 3;  // Python may take that long to exit.
    for (auto each = held_.begin(); each != held_.end();) {
      Held& held = each->second;
      held.is_dropped = culprit != no_rank && culprit != each->first;
      if (held.is_dropped || (culprit == no_rank && !has_ended && seconds_since(held.since) < hold_s)) {
        ++each;
        continue;
      }
      show(STDERR_FILENO, each->first, held.text);
      each = held_.erase(each);
    }
    if (has_ended && mid_line_) show(STDERR_FILENO, no_rank, "\n");
  }

  [[nodiscard]] bool holds_any() const { return !held_.empty(); }

  /// If nobody reads, as after `| head`, the job goes on: the log has it all.
  void show(int stream, int rank, std::string_view text) {
    if (text.empty()) return;
    write_until_stopped(stream, job_.shown == Shown::all && rank != no_rank ? tagged(stream, rank, text) : text);
    if (stream == STDERR_FILENO || isatty(stream) != 0) mid_line_ = text.back() != '\n';
  }

 private:
  struct Held {
    Clock::time_point since = Clock::now();
    std::string text;
    bool is_dropped = false;
  };

  std::string tagged(int stream, int rank, std::string_view text) {
    const Node& node = job_.cluster.ranks.at(rank);
    int& writer = open_line_of_.try_emplace(stream, no_rank).first->second;
    std::string result;
    for (const char c : text) {
      if (writer != rank)
        result += fmt::format("{}[{} {}] ", writer == no_rank ? "" : "\n", name_of(node.role), node.index);
      result += c;
      writer = c == '\n' || c == '\r' ? no_rank : rank;
    }
    return result;
  }

  const JobSpec& job_;
  std::map<int, Held> held_;         ///< Each rank's standard error, from a traceback on.
  std::map<int, int> open_line_of_;  ///< For each stream, the rank that has begun a line.
  bool mid_line_ = false;
};

}  // namespace poseidon::launcher

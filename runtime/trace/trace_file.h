// Writes the ranks' spans in Chrome's trace event format, which Perfetto opens.
#pragma once

#include <poseidon/output_file.h>

#include <string>
#include <vector>

#include "runtime/trace/profile.h"

namespace poseidon {

struct RankTimeline {
  std::string name;
  /// By the chief's clock, in the order of their beginnings.
  std::vector<Span> spans;
};

struct Trace {
  Clock::time_point start;
  std::vector<RankTimeline> ranks;
  std::span<const std::string> layer_names;
  std::span<const TracedModel> models;
  std::optional<Profile> profile;
};

/// The file is replaced whole or not at all, and only if it is an older trace.
class TraceFile {
 public:
  /// Throws if a trace could not be saved now.
  explicit TraceFile(const std::string& path);

  void save(const Trace& trace) const;
  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }

 private:
  void check_replaceable() const;

  std::string complaint_;
  OutputFile file_;
};

}  // namespace poseidon

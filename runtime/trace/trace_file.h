// Writes the ranks' spans in Chrome's trace event format, which Perfetto opens.
#pragma once

#include <ostream>
#include <string>
#include <string_view>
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

constexpr std::string_view trace_start = R"({"traceEvents": [)";

void write_trace(const Trace& trace, std::ostream& out);

}  // namespace poseidon

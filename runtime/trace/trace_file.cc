// A rank is a process there, and its *tracks* are threads: one for the program, and one for each channel. Slices of one
// thread must not overlap, so a track gets as many *lanes* as that takes.
#include "runtime/trace/trace_file.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>

#include "core/settings/config_value.h"

namespace poseidon {
namespace {

constexpr std::string_view trace_start = R"({"traceEvents": [)";

class TraceWriter {
 public:
  TraceWriter(const Trace& trace, std::ostream& out) : trace_(trace), out_(out) {
    for (const TracedModel& model : trace.models) {
      for (std::size_t index = 0; index < model.ids.size(); ++index) {
        members_[model.channels[index]].push_back(model.ids[index]);
      }
    }
  }

  void write_all() {
    // Perfetto reads no further than the first key that it does not know.
    out_ << trace_start;
    for (std::size_t rank = 0; rank < trace_.ranks.size(); ++rank) write_rank(rank);
    out_ << "\n]";
    if (trace_.profile) out_ << ",\n\"profile\": " << dump(profile_json(*trace_.profile));
    out_ << "}\n";
  }

 private:
  using Json = nlohmann::ordered_json;

  struct Lane {
    int thread = 0;
    Clock::time_point free_from;
  };

  static constexpr Channel program_track = 0;
  /// Between two calls, less than this is the calls' own time.
  static constexpr auto shortest_compute = std::chrono::microseconds(20);

  static std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

  void write_event(const Json& event) { out_ << std::exchange(separator_, ",\n") << dump(event); }

  void write_label(const char* what, int thread, const char* key, const Json& value) {
    write_event({{"ph", "M"}, {"pid", process_}, {"tid", thread}, {"name", what}, {"args", {{key, value}}}});
  }

  [[nodiscard]] std::string track_name(Channel track) const {
    const auto found = members_.find(track);
    if (found == members_.end()) return track == program_track ? "program" : "collectives";
    const std::vector<LayerId>& layers = found->second;
    const std::string& first = trace_.layer_names[layers.front()];
    return layers.size() == 1 ? first : fmt::format("{} and {} more", first, layers.size() - 1);
  }

  int thread_for(Channel track, const Span& span) {
    std::vector<Lane>& lanes = lanes_[track];
    auto lane = std::ranges::find_if(lanes, [&](const Lane& each) { return each.free_from <= span.begin; });
    if (lane == lanes.end()) {
      lane = lanes.insert(lanes.end(), {++threads_, span.end});
      write_label("thread_name", lane->thread, "name", track_name(track));
      write_label("thread_sort_index", lane->thread, "sort_index", track);
    }
    lane->free_from = span.end;
    return lane->thread;
  }

  void write_slice(const std::string& kind, const Span& span) {
    const auto us = [](Clock::duration time) { return std::chrono::duration<double, std::micro>(time).count(); };
    const bool has_layer = span.layer != no_layer;
    Json arguments = Json::object();
    if (has_layer || !span.holds_program()) {
      arguments["layer"] = has_layer ? trace_.layer_names[span.layer] : track_name(span.channel);
    }
    if (span.step > 0) arguments["step"] = span.step;
    if (span.kind == Span::Kind::traffic || span.sent_bytes > 0) arguments["sent_bytes"] = span.sent_bytes;
    if (span.peer >= 0) arguments["last to come"] = trace_.ranks[span.peer].name;
    write_event({{"ph", "X"},
                 {"pid", process_},
                 {"tid", thread_for(span.holds_program() ? program_track : span.channel, span)},
                 {"cat", kind},
                 {"name", has_layer ? kind + " " + trace_.layer_names[span.layer] : kind},
                 {"ts", us(span.begin - trace_.start)},
                 {"dur", us(span.end - span.begin)},
                 {"args", std::move(arguments)}});
  }

  void write_rank(std::size_t rank) {
    constexpr std::array kinds{"push input", "push",   "allgather", "wait", "rebuild",
                               "roll call",  "queued", "traffic",   "NCCL"};
    process_ = ++threads_;
    lanes_.clear();
    write_label("process_name", process_, "name", trace_.ranks[rank].name);
    write_label("process_sort_index", process_, "sort_index", rank);
    std::optional<Clock::time_point> resumed;
    for (const Span& span : trace_.ranks[rank].spans) {
      if (span.holds_program()) {
        // What ends in a push is that layer's.
        const LayerId layer = span.kind <= Span::Kind::push ? span.layer : no_layer;
        if (resumed && span.begin - *resumed > shortest_compute) {
          write_slice("compute", {.step = span.step, .begin = *resumed, .end = span.begin, .layer = layer});
        }
        resumed = std::max(resumed.value_or(span.end), span.end);
      }
      write_slice(kinds.at(static_cast<std::size_t>(span.kind)), span);
    }
  }

  const Trace& trace_;
  std::ostream& out_;
  std::map<Channel, std::vector<LayerId>> members_;
  const char* separator_ = "\n";
  int threads_ = 0;  ///< As in Linux, processes and threads share one range of ids.
  int process_ = 0;
  std::map<Channel, std::vector<Lane>> lanes_;
};

}  // namespace

TraceFile::TraceFile(const std::string& path)
    : complaint_("cannot write the trace to " + excerpt(path)), file_(path, complaint_) {
  check_replaceable();
}

void TraceFile::save(const Trace& trace) const {
  check_replaceable();  // The program may have saved its weights there.
  file_.write([&](std::ostream& out) { TraceWriter(trace, out).write_all(); });
}

void TraceFile::check_replaceable() const {
  std::error_code is_absent;
  if (file_size(path(), is_absent) == 0 || is_absent) return;
  std::string start(trace_start.size(), '\0');
  std::ifstream(path()).read(start.data(), std::ssize(start));
  if (start != trace_start) throw Error(complaint_ + ": that would replace a file that is not a trace");
}

}  // namespace poseidon

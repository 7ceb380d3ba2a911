// Where a rank's output goes: all of it to the rank's log. The terminal gets that of the ranks that are shown, and
// everyone's warnings.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <system_error>

#include "launcher/os/logs.h"
#include "launcher/os/text.h"
#include "launcher/os/traceback.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

class RankOutput {
 public:
  enum class Stream : std::uint8_t { output, errors };

  RankOutput(const RankSpec& spec, EventSender& events)
      : name_(log_name(spec.node)),
        log_(open_log(spec.workload.logs, name_)),
        is_chief_(spec.node.is_chief()),
        is_shown_(spec.is_shown),
        events_(events) {}

  void write(Stream stream, std::string_view text) {
    if (text.empty()) return;
    if (!write_all(log_.get(), text) && !std::exchange(log_failed_, true)) {
      const std::string cause = std::generic_category().message(errno);
      print(Stream::errors,
            fmt::format("psd_run: warning: {} on {} is incomplete: {}\n", name_, own_hostname(), cause));
    }
    tail_ += text;
    if (tail_.size() > 2 * kept_bytes) tail_.erase(0, tail_.size() - kept_bytes);
    if (is_chief_) return print(stream, text);

    // The others' lines come whole, so that they do not mix.
    std::string& open_line = open_lines_.at(static_cast<std::size_t>(stream));
    open_line += text;
    const std::size_t whole = open_line.size() > kept_bytes ? open_line.size() : open_line.rfind('\n') + 1;
    pass_on(stream, std::string_view(open_line).substr(0, whole));
    open_line.erase(0, whole);
  }

  /// The command has ended, perhaps within a line.
  void end_lines() {
    for (const Stream stream : {Stream::output, Stream::errors}) {
      const std::string line = std::exchange(open_lines_.at(static_cast<std::size_t>(stream)), "");
      if (!line.empty()) pass_on(stream, line + '\n');
    }
  }

  /// They reach back to the beginning of a traceback that has come shortly before the end.
  [[nodiscard]] std::string last_lines() const {
    const std::string_view tail = tail_;
    const Words lines = lines_of(tail.substr(tail.size() - std::min(tail.size(), usual_bytes)));
    std::string usual = join(std::span(lines).last(std::min(lines.size(), usual_lines)), "\n");
    const std::size_t traceback = last_traceback(tail);
    const std::size_t frame = tail.rfind("File \"");
    if (traceback == std::string_view::npos || frame == std::string_view::npos ||
        lines_of(tail.substr(frame)).size() > most_lines_after_frames) {
      return usual;
    }
    const std::string whole = join(lines_of(tail.substr(traceback)), "\n");
    return whole.size() > usual.size() ? whole : usual;
  }

 private:
  static constexpr std::size_t kept_bytes = std::size_t{64} << 10;
  static constexpr std::size_t usual_bytes = 4096;
  static constexpr std::size_t usual_lines = 20;
  static constexpr std::size_t most_lines_after_frames = 400;

  /// Of a progress bar, only the last state counts.
  static Words lines_of(std::string_view text) {
    Words lines;
    for (const std::string& line : split(text, '\n')) {
      if (const Words states = split(line, '\r'); !states.empty()) lines.push_back(states.back());
    }
    return lines;
  }

  void print(Stream stream, std::string_view text) {
    if (!text.empty()) events_.send("print", {{stream == Stream::output ? "out" : "err", text}});
  }

  void pass_on(Stream stream, std::string_view lines) {
    if (is_shown_) return print(stream, lines);
    for (const std::string& line : split(lines, '\n')) {
      // A warning may follow a progress bar on the same line.
      const std::size_t warning = line.find("poseidon: warning: ");
      if (warning != std::string::npos) print(Stream::errors, line.substr(warning) + '\n');
    }
  }

  std::string name_;
  Descriptor log_;
  bool is_chief_;
  bool is_shown_;
  EventSender& events_;
  bool log_failed_ = false;
  std::array<std::string, 2> open_lines_;
  std::string tail_;
};

}  // namespace poseidon::launcher

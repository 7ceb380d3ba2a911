// Where a rank's output goes: all of it to the rank's log. The terminal gets the chief's, and everyone's warnings.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <system_error>

#include "launcher/os/logs.h"
#include "launcher/os/text.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

class RankOutput {
 public:
  enum class Stream : std::uint8_t { output, errors };

  RankOutput(const std::string& folder, const Node& node, EventSender& events)
      : name_(log_name(node)),
        log_(open_log(folder, name_)),
        is_chief_(node.role == Role::worker && node.index == 0),
        events_(events) {}

  void write(Stream stream, std::string_view text) {
    if (text.empty()) return;
    if (!write_all(log_.get(), text) && !std::exchange(log_failed_, true)) {
      const std::string cause = std::generic_category().message(errno);
      events_.send(
          "print",
          {{"err", fmt::format("psd_run: warning: {} on {} is incomplete: {}\n", name_, own_hostname(), cause)}});
    }
    keep_end(tail_ += text);
    if (is_chief_) return events_.send("print", {{stream == Stream::output ? "out" : "err", text}});

    std::string& open_line = open_lines_.at(static_cast<std::size_t>(stream));
    for (const std::string& line : take_whole_lines(open_line += text)) {
      // A warning may follow a progress bar on the same line.
      const std::size_t warning = line.find("poseidon: warning: ");
      if (warning != std::string::npos) events_.send("print", {{"err", line.substr(warning) + '\n'}});
    }
    keep_end(open_line);
  }

  [[nodiscard]] std::string last_lines() const {
    Words lines;
    for (const std::string& line : split(tail_, '\n')) {
      // Of a progress bar, only the last state counts.
      if (const Words states = split(line, '\r'); !states.empty()) lines.push_back(states.back());
    }
    return join(std::span(lines).last(std::min(lines.size(), tail_lines)), "\n");
  }

 private:
  static constexpr std::size_t kept_bytes = 4096;
  static constexpr std::size_t tail_lines = 20;

  static void keep_end(std::string& text) { text.erase(0, text.size() - std::min(text.size(), kept_bytes)); }

  std::string name_;
  Descriptor log_;
  bool is_chief_;
  EventSender& events_;
  bool log_failed_ = false;
  std::array<std::string, 2> open_lines_;
  std::string tail_;
};

}  // namespace poseidon::launcher

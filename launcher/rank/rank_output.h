// Where a rank's output goes: all of it to the rank's log. The terminal gets the chief's, and everyone's warnings.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "launcher/os/descriptor.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

class RankOutput {
 public:
  enum class Stream : std::uint8_t { output, errors };

  RankOutput(const std::string& folder, const Node& node, EventSender& events);

  void write(Stream stream, std::string_view text);
  [[nodiscard]] std::string last_lines() const;

 private:
  std::string name_;
  Descriptor log_;
  bool is_chief_;
  EventSender& events_;
  bool log_failed_ = false;
  std::array<std::string, 2> open_lines_;
  std::string tail_;
};

}  // namespace poseidon::launcher

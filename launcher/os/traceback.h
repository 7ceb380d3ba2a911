// Finds Python's tracebacks in a program's output. torch.distributed puts the rank before each of their lines.
#pragma once

#include <algorithm>
#include <string_view>

namespace poseidon::launcher {

constexpr std::string_view traceback_heading = "Traceback (most recent call last):";

/// Where the line begins that has that place.
inline std::size_t line_start(std::string_view text, std::size_t place) { return text.rfind('\n', place) + 1; }

/// Where the first one begins, or npos.
inline std::size_t first_traceback(std::string_view text) {
  const std::size_t heading = text.find(traceback_heading);
  return heading == std::string_view::npos ? heading : line_start(text, heading);
}

/// Where the last one begins, or npos. Those that it was raised from count as part of it. A DataLoader quotes its
/// worker's, and a destructor's may follow: those two count as part of the one before them.
inline std::size_t last_traceback(std::string_view text) {
  constexpr std::size_t link_bytes = 300;  // The sentence that joins two, and the lines around it.
  std::size_t begin = std::string_view::npos;
  for (std::size_t heading = 0; (heading = text.rfind(traceback_heading)) != std::string_view::npos;) {
    begin = line_start(text, heading);
    const std::string_view link = text.substr(0, heading).substr(heading - std::min(heading, link_bytes));
    const auto has = [&](std::string_view words) { return link.find(words) != std::string_view::npos; };
    if (!has("above exception") && !has("Exception ignored") && !link.ends_with("Original ")) break;
    text = text.substr(0, begin);
  }
  return begin;
}

}  // namespace poseidon::launcher

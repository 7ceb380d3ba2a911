// Times and sizes, as the plan, the summary and the prediction print them.
#pragma once

#include <fmt/core.h>

#include <string>

namespace poseidon {

inline std::string format_time(double seconds) {
  if (seconds >= 10) return fmt::format("{:.1f} s", seconds);
  const double ms = seconds * 1e3;
  return fmt::format("{:.{}f} ms", ms, ms > 0 && ms < 1 ? 3 : ms < 100 ? 1 : 0);
}

inline std::string format_bytes(double bytes) {
  if (bytes < 1e3) return fmt::format("{:.0f} B", bytes);
  if (bytes < 1e6) return fmt::format("{:.1f} kB", bytes / 1e3);
  return bytes < 1e9 ? fmt::format("{:.1f} MB", bytes / 1e6) : fmt::format("{:.1f} GB", bytes / 1e9);
}

}  // namespace poseidon

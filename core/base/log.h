// Logs a line to standard error in one write, so that the lines of several ranks do not mix.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace poseidon {

inline void log_line(std::string_view text) {
  const std::string line = "poseidon: " + std::string(text) + "\n";
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

}  // namespace poseidon

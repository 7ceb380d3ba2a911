#pragma once

#include <cstdint>
#include <fstream>
#include <string>

/// This process's memory by a key of /proc/self/status, such as "VmRSS:" for now and "VmHWM:" for the peak.
inline std::int64_t status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) continue;
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

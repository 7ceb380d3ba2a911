// The file that a trace goes to. It is replaced whole or not at all, and only if it is an older trace.
#pragma once

#include <filesystem>
#include <string>

#include "runtime/trace/trace_file.h"

namespace poseidon {

class TraceTarget {
 public:
  /// Throws if a trace could not be saved now. The program may change its folder afterwards.
  explicit TraceTarget(std::string path);

  void save(const Trace& trace) const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  void check_replaceable() const;
  [[nodiscard]] std::string draft_path() const;
  [[noreturn]] void refuse(const std::string& cause) const;
  [[noreturn]] void give_up_draft() const;

  std::string as_given_;
  std::filesystem::path path_;
};

}  // namespace poseidon

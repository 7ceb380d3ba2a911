// The file that a trace goes to. It is replaced whole or not at all, and only if it is an older trace.
#pragma once

#include <poseidon/output_file.h>

#include "runtime/trace/trace_file.h"

namespace poseidon {

class TraceTarget {
 public:
  /// Throws if a trace could not be saved now.
  explicit TraceTarget(const std::string& path);

  void save(const Trace& trace) const;
  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }

 private:
  void check_replaceable() const;

  std::string complaint_;
  OutputFile file_;
};

}  // namespace poseidon
